#include <cmath>

#include "base/utf8.h"
#include "engine/data/thumbnail.h"
#include "engine/tasks/detection/box_scorer.h"
#include "engine/tasks/segmentation/gallery.h"
#include "worker/config/catalog.h"
#include "worker/config/data_defaults.h"
#include "worker/config/fields.h"
#include "worker/config/graphs.h"
#include "worker/config/photo_defaults.h"
#include "worker/config/skipped_files.h"
#include "worker/config/step_config.h"
#include "worker/config/volume_defaults.h"
#include "worker/inference/answers.h"
#include "worker/inference/box_examples.h"
#include "worker/inference/queries.h"
#include "worker/inference/saved_model.h"
#include "worker/inference/validation.h"

namespace traind {
namespace {

// A message may have 4 MiB.
constexpr int64_t kMostAnswerBytes = 3 << 20;
// An answer is held this often while it is sent.
constexpr int64_t kCopies = 3;

// The most that the mistakes take while they are ranked, listed and sent.
int64_t mistakes_bytes(const internal::EvaluateTask& task, const Dataset& dataset) {
  constexpr int64_t kPerMistake = 2 << 10;
  const int64_t each = kPerMistake + (task.thumbnails() ? kMostThumbnailBytes : 0);
  return kCopies * std::min(task.mistakes() * each, kMostAnswerBytes) +
         (task.thumbnails() ? thumbnail_making_bytes(dataset) : 0);
}

// What a detector's mistakes take beyond that.
int64_t boxes_bytes(const internal::EvaluateTask& task, const ScorerOptions& options) {
  return kBoxExamples * mistake_boxes_bytes(options) +
         (task.thumbnails() ? box_example_bytes(options) + kCopies * Gallery::kMostImageBytes : 0);
}

// The thumbnails share what the rest of the answer leaves, and fit that in base64 too.
void add_thumbnails(Validator::Result& result, const Dataset& dataset, const Decoding& decoding, Reporter& reporter) {
  int64_t room = (kMostAnswerBytes - static_cast<int64_t>(result.validation.ByteSizeLong())) * 7 / 10;
  for (int place = 0; place < result.validation.mistakes_size(); ++place) {
    const int64_t share = room / (result.validation.mistakes_size() - place);
    std::string jpeg = make_thumbnail(dataset, result.mistaken[place], decoding, share);
    room -= std::ssize(jpeg);
    result.validation.mutable_mistakes(place)->set_thumbnail(std::move(jpeg));
    reporter.count_batch();
  }
}

void add_examples(const Gallery& gallery, const Dataset& dataset, const SavedModel& model, v1::Validation& validation) {
  for (const Gallery::Case& one : gallery.cases()) {
    v1::Example& example = *validation.add_examples();
    example.set_path(escaped_utf8(dataset.name(one.index)));
    if (one.dice) example.set_dice(*one.dice);
    example.set_truth(one.truth);
    example.set_predicted(one.predicted);
  }
  *validation.mutable_legend() =
      legend_of(model.output_names(), model.phase().job.model().num_classes(), dataset.info().has_ignored);
}

// A folder and its data.yaml are one set.
bool is_same_set(const std::filesystem::path& one, const std::filesystem::path& other) {
  const auto top = [](const std::filesystem::path& path) {
    return path.filename() == "data.yaml" ? path.parent_path() : path;
  };
  std::error_code error;
  return std::filesystem::equivalent(top(one), top(other), error);
}

// Whether `path` is the job's own set of boxes, and the job trained on any validation photos in it like on the rest.
bool overrode_split(const PhaseSettings& phase, const std::string& path) {
  const v1::DataSpec& data = phase.data;
  const bool followed_it = data.split_by() == "set" && data.validation_fraction() > 0 && !data.has_folds();
  return phase.format.letterboxes() && !data.has_validation() && !followed_it && is_same_set(path, data.train());
}

// What the job held out takes the place of the set's validation photos.
Subset untrained_samples(Catalog& catalog, const v1::DataSpec& data) {
  const Catalog::Sets opened = catalog.open(data);
  if (opened.train.dataset().info().held_out.empty()) return catalog.open_to_score(data, data.train());
  if (opened.validation) return *opened.validation;
  refuse("the job trained on the validation photos of {} and held out none; name the folder or file to score it on",
         data.train());
}

Subset samples_to_score(Catalog& catalog, const v1::DataSpec& data, const std::string& path) {
  if (!path.empty() && !find_format(data.format()).reads_files()) {
    refuse("the job's data is {}, so it has no files to be scored on", data.format());
  }
  if (!path.empty()) return about("the data", [&] { return catalog.open_to_score(data, path); });
  if (data.has_validation())
    return about("data.validation", [&] { return catalog.open_to_score(data, data.validation()); });
  if (splits_train(data)) {
    if (const auto opened = catalog.open(data); opened.validation) return *opened.validation;
  }
  refuse("the job has no validation set; name the data to score it on");
}

// The data's, unless the job kept a pretrained head that is for others.
std::vector<std::string> classes_to_score(const SavedModel& model) {
  const auto& trained = model.manifest().classes();
  const std::vector<std::string>& outputs = model.output_names();
  const bool are_first = std::ranges::mismatch(trained, outputs).in1 == trained.end();
  if (!are_first && model.phase().format.decodes()) return outputs;
  return {trained.begin(), trained.end()};
}

}  // namespace

v1::Validation evaluate(const internal::EvaluateTask& task, int cores, Reporter& reporter) {
  SavedModel model(task.query(), cores, reporter);
  const PhaseSettings& phase = model.phase();
  Locations locations = locations_of(task.query());
  // Only the checkpoint knows what was held out, whatever samples have come or gone since.
  const bool is_resplit = overrode_split(phase, task.path());
  if (is_resplit || (task.path().empty() && !phase.data.has_validation())) {
    locations.own_checkpoint = task.query().checkpoint_folder();
  }
  Catalog catalog(phase.job, phase.model, locations, cores, classes_to_score(model));
  const Subset samples =
      is_resplit ? untrained_samples(catalog, phase.data) : samples_to_score(catalog, phase.data, task.path());
  if (!task.path().empty() && !catalog.volumes().empty()) {
    about(task.path(), [&] { check_same_kind(*catalog.volumes().front(), model.knows_preprocessing()); });
  }

  std::optional<Gallery> gallery;
  if (task.thumbnails() && phase.format.resamples()) gallery.emplace(samples);
  std::optional<Feed> feed;
  std::optional<Validator> validator;
  const auto describe = [&](StateTable& table) {
    feed = validation_feed(phase, samples, task.path().empty() ? "the validation set" : task.path(), cores);
    const StepConfig config = step_config(phase, *feed);
    int64_t bytes = validation_bytes(*feed, config, true) + mistakes_bytes(task, samples.dataset());
    if (gallery) bytes += Gallery::bytes(samples) + kCopies * Gallery::kMostImageBytes;
    if (config.task->has_boxes()) bytes += boxes_bytes(task, scorer_options(*feed, config, true));
    bytes = std::max(bytes, catalog.scan_bytes());
    for (const auto& volumes : catalog.volumes()) bytes = std::max(bytes, volumes->preparation_bytes());
    return SavedModel::Work{validation_graph(*feed, config, table), catalog.bytes() + bytes, config.target_scale,
                            short_validation_graph(*feed, config, table), config.task->has_own_loss()};
  };
  model.load(phase.inference_batch, describe, [&](const ProgramPlan& program, State& state, Arena& arena) {
    const Validator::Options options{model.output_names(), true, task.mistakes(), gallery ? &*gallery : nullptr};
    validator.emplace(*feed, step_config(phase, *feed), options, program, model.short_program(), state, arena);
  });
  for (const auto& volumes : catalog.volumes()) volumes->prepare([&](int64_t /*done*/) { reporter.count_batch(); });

  const DatasetInfo& data = samples.dataset().info();
  SkippedFiles skipped(data.samples + std::ssize(data.skipped));
  const auto note = [&](std::span<const SkippedFile> files) {
    reporter.count_batch();
    for (const SkippedFile& file : files) skipped.add(file);
  };
  note(data.skipped);
  Validator::Result found = validator->run(note);
  validator.reset();
  if (!task.path().empty()) skipped.check_limit(ErrorCode::kInvalidArgument);
  if (gallery) add_examples(*gallery, samples.dataset(), model, found.validation);
  if (task.thumbnails()) {
    add_box_examples(found, samples.dataset(), decoding_of(phase.data), model.output_names());
    add_thumbnails(found, samples.dataset(), decoding_of(phase.data), reporter);
  }
  v1::Validation result = std::move(found.validation);
  const internal::Cursor& cursor = model.manifest().cursor();
  result.set_step(cursor.step());
  result.set_epoch(std::ceil(cursor.epochs()));
  return result;
}

}  // namespace traind
