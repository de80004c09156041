#include "server/service/references.h"

#include "base/error.h"
#include "proto/job_state.h"

namespace traind {
namespace {

constexpr std::string_view kScheme = "job://";

}  // namespace

std::string referenced_job(const std::string& reference) {
  return reference.starts_with(kScheme) ? reference.substr(0, reference.find('@')).substr(kScheme.size()) : "";
}

References::References(v1::JobSpec& spec, const Components& components, Scheduler& scheduler)
    : components_(components), scheduler_(scheduler), workspace_(components.folder), sources_{workspace_.path()} {
  if (spec.model().weights().starts_with(kScheme)) {
    spec.mutable_model()->set_weights(
        pin(spec.model().weights(), "model.weights", Sources::kWeights, CheckpointPart::kWeights));
  }
  if (!spec.has_resume_from()) return;
  if (!spec.resume_from().starts_with(kScheme)) {
    refuse("resume_from is {:?}; write it as job://ID or job://ID@STEP", spec.resume_from().substr(0, 128));
  }
  spec.set_resume_from(pin(spec.resume_from(), "resume_from", Sources::kResumeFrom, CheckpointPart::kWhole));
}

std::string References::pin(const std::string& reference, std::string_view field, const char* link_name,
                            CheckpointPart part) {
  const size_t at = reference.find('@');
  const std::string id = referenced_job(reference);
  const bool has_choice = at != std::string::npos;
  const std::string usual_choice = part == CheckpointPart::kWhole ? "latest" : "";
  try {
    const v1::Job job = scheduler_.snapshot(id).job;
    const auto warn = [&](const std::string& warning) {
      scheduler_.warn(id, warning);
      warnings_.push_back(fmt::format("{}: in job {}, {}", field, id, warning));
    };
    const int32_t step = components_.checkpoints.link(job, has_choice ? reference.substr(at + 1) : usual_choice, part,
                                                      sources_.folder / link_name, warn);
    if (!has_choice && !has_ended(job)) {
      warnings_.push_back(
          fmt::format("{}: job {} has not finished, and its checkpoint of step {} is used", field, id, step));
    }
    sources_.job_ids.push_back(id);
    return fmt::format("{}{}@{}", kScheme, id, step);
  } catch (const Error& error) {
    fail(error.code(), "{}: {}", field, error.what());
  }
}

}  // namespace traind
