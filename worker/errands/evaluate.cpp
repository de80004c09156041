#include <cmath>

#include "worker/errands/errands.h"
#include "worker/errands/saved_model.h"
#include "worker/skipped_files.h"
#include "worker/spec/catalog.h"
#include "worker/spec/fields.h"
#include "worker/spec/task.h"
#include "worker/spec/volume_defaults.h"
#include "worker/validation.h"

namespace traind {
namespace {

Subset samples_to_score(Catalog& catalog, const v1::DataSpec& data, const std::string& path) {
  if (!path.empty() && data.format() == "synthetic")
    refuse("the job's data is synthetic, so it has no files to be scored on");
  if (!path.empty()) return Subset(about("the data", [&] { return catalog.open(data, path); }));
  if (data.has_validation())
    return Subset(about("data.validation", [&] { return catalog.open(data, data.validation()); }));
  const bool splits = data.validation_fraction() > 0 || !data.validation_list().empty();
  if (splits) {
    if (const auto opened = catalog.open(data); opened.validation) return *opened.validation;
  }
  refuse("the job has no validation set; name the data to score it on");
}

// The data's, unless the job kept a pretrained head that is for others.
std::vector<std::string> classes_to_score(const SavedModel& model) {
  const auto& trained = model.manifest().classes();
  const std::vector<std::string>& outputs = model.output_names();
  const bool are_first = std::ranges::mismatch(trained, outputs).in1 == trained.end();
  if (!are_first && model.phase().data.format() == "image_folder") return outputs;
  return {trained.begin(), trained.end()};
}

}  // namespace

v1::Validation evaluate(const internal::EvaluateTask& task, int cores, Reporter& reporter) {
  SavedModel model(task.errand(), cores, reporter);
  const PhaseSettings& phase = model.phase();
  Sources sources = sources_of(task.errand());
  // Only the checkpoint knows what was held out, whatever samples have come or gone since.
  if (task.path().empty() && !phase.data.has_validation()) sources.own_checkpoint = task.errand().checkpoint_folder();
  Catalog catalog(phase.job, phase.model, sources, cores, classes_to_score(model));
  const Subset samples = samples_to_score(catalog, phase.data, task.path());
  if (!task.path().empty() && !catalog.volumes().empty()) {
    about(task.path(), [&] { check_same_kind(*catalog.volumes().front(), model.knows_preprocessing()); });
  }

  std::optional<Feed> feed;
  std::optional<Validator> validator;
  const auto describe = [&](StateTable& table) {
    feed = validation_feed(phase, samples, task.path().empty() ? "the validation set" : task.path(), cores);
    int64_t bytes = std::max(feed->bytes(), catalog.scan_bytes());
    for (const auto& volumes : catalog.volumes()) bytes = std::max(bytes, volumes->preparation_bytes());
    return SavedModel::Work{validation_graph(*feed, task_of(phase, *feed), table), catalog.bytes() + bytes};
  };
  model.load(phase.micro_batch, describe, [&](const ProgramPlan& program, State& state, Arena& arena) {
    validator.emplace(*feed, task_of(phase, *feed), program, state, arena);
  });
  for (const auto& volumes : catalog.volumes()) volumes->prepare([&](int64_t /*done*/) { reporter.count_batch(); });

  const DatasetInfo& data = samples.dataset().info();
  SkippedFiles skipped(data.samples + std::ssize(data.skipped));
  const auto note = [&](std::span<const SkippedFile> files) {
    reporter.count_batch();
    for (const SkippedFile& file : files) skipped.add(file);
  };
  note(data.skipped);
  v1::Validation result = validator->run(note);
  if (!task.path().empty()) skipped.check_limit(ErrorCode::kInvalidArgument);
  const internal::Cursor& cursor = model.manifest().cursor();
  result.set_step(cursor.step());
  result.set_epoch(std::ceil(cursor.epochs()));
  return result;
}

}  // namespace traind
