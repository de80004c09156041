#include "client/trainctl/progress.h"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "base/text.h"
#include "client/trainctl/terminal.h"
#include "client/trainctl/views.h"
#include "proto/job_state.h"

namespace traind::trainctl {
namespace {

constexpr std::chrono::seconds kLineInterval{20};
constexpr size_t kLeastBar = 10;
constexpr size_t kMostBar = 40;

// The most important come first.
std::vector<std::string> details(const v1::Job& job) {
  std::vector<std::string> parts{fmt::format("{}/{}", job.step(), job.total_steps())};
  if (job.step() == 0) return {parts[0], "starting"};
  parts.push_back(fmt::format("loss {:.4g}", job.loss()));
  parts.push_back(format_duration(job.eta_seconds()) + " left");
  parts.push_back(format_speed(job.samples_per_second()));
  parts.push_back(format_bytes(job.memory().cached_bytes()));
  parts.push_back(fmt::format("epoch {}", job.epoch()));
  return parts;
}

std::string joined(const std::vector<std::string>& parts) { return fmt::format("{}", fmt::join(parts, "  ")); }

}  // namespace

std::string progress_bar(const v1::Job& job, size_t columns) {
  std::vector<std::string> parts = details(job);
  constexpr size_t kFrame = std::string_view("[] ").size();
  if (parts.size() > 2 && joined(parts).size() + kFrame + kLeastBar > columns) parts.pop_back();
  while (parts.size() > 1 && joined(parts).size() > columns) parts.pop_back();
  const std::string text = joined(parts);
  if (text.size() + kFrame + kLeastBar > columns) return fit(text, columns);
  // A multiple of the least width, so that the bar holds still as the numbers change.
  const size_t width = std::min(kMostBar, (columns - text.size() - kFrame) / kLeastBar * kLeastBar);
  const size_t done = std::min(width, width * job.step() / std::max(job.total_steps(), 1));
  return fmt::format("[{}{}] {}", std::string(done, '#'), std::string(width - done, '.'), text);
}

Progress::~Progress() { print_status(""); }

void Progress::update(const v1::Job& job) {
  note_news(job);
  if (job.state() != v1::JOB_STATE_RUNNING) return print_status("");
  if (const auto columns = status_columns()) return print_status(progress_bar(job, *columns));
  if (const auto now = std::chrono::steady_clock::now(); job.step() > 0 && now >= next_line_) {
    print_note("step {}", joined(details(job)));
    next_line_ = now + kLineInterval;
  }
}

void Progress::note_news(const v1::Job& job) {
  for (const std::string& warning : job.warnings()) {
    if (warnings_.insert(warning).second) print_warning(warning);
  }
  const v1::Validation& validation = job.validation();
  if (job.has_validation() && std::exchange(validated_step_, validation.step()) < validation.step()) {
    print_note("epoch {} validation: {}", validation.epoch(), describe_scores(validation, job));
  }
  if (job.has_data_wait() && !std::exchange(has_noted_data_wait_, true)) {
    print_note("the job waits for data {}", describe_wait(job.data_wait()));
  }
  const bool waits = !has_ended(job);  // A running one may wait for its GPU.
  const std::string note =
      waits && !job.reason().empty() ? fmt::format("{}: {}", state_name(job.state()), printable(job.reason())) : "";
  if (std::exchange(waiting_note_, note) != note && !note.empty()) print_note_text(note);
}

}  // namespace traind::trainctl
