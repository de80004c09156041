#include <fcntl.h>
#include <fmt/format.h>
#include <strings.h>

#include <cmath>

#include "engine/data/augment.h"
#include "engine/data/formats.h"
#include "engine/volumes/volume_file.h"
#include "worker/errands/answers.h"
#include "worker/errands/errands.h"
#include "worker/errands/input_array.h"
#include "worker/errands/saved_model.h"
#include "worker/spec/data_defaults.h"
#include "worker/spec/task.h"
#include "worker/spec/volume_defaults.h"
#include "worker/validation.h"

namespace traind {
namespace {

using Inputs = google::protobuf::RepeatedPtrField<internal::Input>;

bool is_array(const internal::Input& input) {
  return strcasecmp(std::filesystem::path(input.name()).extension().c_str(), ".npy") == 0;
}

// The keys of `data` that turn a photo or a NIfTI volume into the model's input. A job that trained on arrays has
// them only from the weights that it started from; with noise for data, the usual ones serve.
std::optional<v1::DataSpec> preparation_of(const SavedModel& model) {
  const internal::Preprocessing& recorded = model.manifest().preprocessing();
  v1::JobSpec job = model.phase().job;
  if (recorded.interpolation().empty() && recorded.mean().empty() && job.data().format() != "synthetic")
    return std::nullopt;
  job.mutable_data()->set_format(model.phase().model.spatial_axes == 3 ? "volumes" : "image_folder");
  return merged_data(usual_data(job, model.phase().model, {}), inherited_data(job, recorded));
}

[[noreturn]] void refuse_unprepared() {
  refuse("the job was trained on arrays, and does not know how they were made; give a .npy file like them");
}

// Runs a model that labels whole images, on photos and on arrays.
class Classifier {
 public:
  Classifier(SavedModel& model, const Inputs& inputs, Reporter& reporter) : model_(model), reporter_(reporter) {
    PhaseSettings phase = model.phase();
    const std::optional<v1::DataSpec> preparation = preparation_of(model);
    phase.data = preparation.value_or(v1::DataSpec());
    transform_ = plain_transform(phase);
    std::vector<std::filesystem::path> files;
    std::vector<std::filesystem::path> folders;
    int64_t samples = 0;
    for (const internal::Input& input : inputs) {
      fault_in(input, [&] { samples += is_array(input) ? open_array(input).samples() : 1; });
      if (is_array(input)) continue;
      folders.push_back(files.emplace_back(input.file()).parent_path());
    }
    if (preparation && transform_.depth == 0 && (transform_.channels == 1 || transform_.channels == 3)) {
      photos_ = open_photos(DataRoots(folders), files);
    }
    model.load(
        samples, std::bind_front(&Classifier::describe, this),
        [&](const ProgramPlan& program, State& state, Arena& arena) { executor_.emplace(program, state, arena); });
    batch_.resize(model.phase().micro_batch * transform_.elements());
    outputs_.resize(model.phase().micro_batch * outputs_per_sample());
    if (photos_) reader_ = photos_->reader(transform_);
  }

  void run(const Inputs& inputs, Answers& answers) {
    int64_t photo = 0;
    for (const internal::Input& input : inputs) {
      const auto add = [&] { is_array(input) ? add_array(input, answers) : add_photo(input, photo++, answers); };
      if (std::optional<v1::Prediction> fault = fault_in(input, add)) waiting_.push_back(std::move(*fault));
    }
    flush(answers);
  }

 private:
  int64_t outputs_per_sample() const { return model_.phase().job.model().num_classes(); }

  SavedModel::Work describe(StateTable& table) const {
    const Task task = task_of(model_.phase());
    const int64_t output_bytes = task.samples.shape[0] * outputs_per_sample() * size_of(DType::kF32);
    const int64_t photo_bytes =
        photos_ ? photos_->bytes() + photos_->reader_bytes(transform_, 1) + transform_.elements() : 0;
    return {prediction_graph(task, table), task.samples.bytes() + output_bytes + photo_bytes + Answers::kBytes};
  }

  InputArray open_array(const internal::Input& input) const {
    return {input.file(), transform_, model_.phase().model.takes_rows};
  }

  std::span<float> next_sample() {
    return std::span(batch_).subspan(filled_ * transform_.elements(), transform_.elements());
  }

  void add_array(const internal::Input& input, Answers& answers) {
    const InputArray array = open_array(input);
    for (int64_t index = 0; index < array.samples(); ++index) {
      array.read(index, next_sample());
      commit_sample(input, index, answers);
    }
  }

  void add_photo(const internal::Input& input, int64_t index, Answers& answers) {
    if (!reader_) refuse_unprepared();
    std::vector<uint8_t> pixels(transform_.elements());
    int32_t label = 0;
    Random unused({0});
    const auto damage = reader_->read(index, unused, std::as_writable_bytes(std::span(pixels)),
                                      std::as_writable_bytes(std::span(&label, 1)));
    if (damage) refuse("{}", damage->reason);
    normalise(transform_, pixels, next_sample());
    commit_sample(input, 0, answers);
  }

  void commit_sample(const internal::Input& input, int64_t index, Answers& answers) {
    v1::Prediction& prediction = waiting_.emplace_back();
    prediction.set_path(input.name());
    prediction.set_index(index);
    if (++filled_ == model_.phase().micro_batch) flush(answers);
  }

  void flush(Answers& answers) {
    if (std::exchange(filled_, 0) > 0) {
      executor_->write(ports::kSamples, std::as_bytes(std::span(batch_)));
      executor_->read(executor_->run(), ports::kPredictions, std::as_writable_bytes(std::span(outputs_)));
      reporter_.count_batch();
    }
    std::span<const float> outputs = outputs_;
    for (v1::Prediction& prediction : waiting_) {
      if (prediction.error().empty()) {
        fill_in(prediction, outputs.first(outputs_per_sample()));
        outputs = outputs.subspan(outputs_per_sample());
      }
      answers.add(std::move(prediction));
    }
    waiting_.clear();
  }

  void fill_in(v1::Prediction& prediction, std::span<const float> row) const {
    if (!std::ranges::all_of(row, [](float value) { return std::isfinite(value); })) {
      prediction.set_error("the model's outputs are not finite; look for NaN and infinity in it");
    } else if (model_.output_names().empty()) {
      prediction.mutable_values()->Assign(row.begin(), row.end());
    } else {
      prediction.mutable_probabilities()->Assign(row.begin(), row.end());
      prediction.set_label(model_.output_names().at(std::ranges::max_element(row) - row.begin()));
    }
  }

  SavedModel& model_;
  Reporter& reporter_;
  Transform transform_;
  // Both are null if the job cannot take photos.
  std::shared_ptr<const Dataset> photos_;
  std::unique_ptr<SampleReader> reader_;
  std::optional<Executor> executor_;
  std::vector<float> batch_;
  std::vector<float> outputs_;
  int64_t filled_ = 0;
  // Those of the samples in `batch_`, with the errors that came between them.
  std::vector<v1::Prediction> waiting_;
};

void classify(SavedModel& model, const Inputs& inputs, Reporter& reporter) {
  Classifier classifier(model, inputs, reporter);
  Answers answers(model.output_names(), reporter);
  classifier.run(inputs, answers);
  answers.flush();
}

void write_masks(const SavedModel& model, const Inputs& inputs, Reporter& reporter,
                 const std::function<void(const internal::Input&)>& write) {
  Answers answers(model.output_names(), reporter);
  for (const internal::Input& input : inputs) {
    v1::Prediction written;
    written.set_path(input.name());
    written.set_mask(input.mask_file());
    answers.add(fault_in(input, [&] { write(input); }).value_or(written));
    answers.flush();
  }
}

// Each array of images gets one of labels, without the channels' axis.
void segment_images(SavedModel& model, const Inputs& inputs, Reporter& reporter) {
  const Transform transform = plain_transform(model.phase());
  const int64_t pixels = transform.extents().count();
  const int64_t classes = model.phase().job.model().num_classes();
  const auto describe = [&](StateTable& table) {
    const Task task = task_of(model.phase());
    const int64_t output_bytes = model.phase().micro_batch * pixels * classes * size_of(DType::kF32);
    return SavedModel::Work{prediction_graph(task, table),
                            task.samples.bytes() + output_bytes + pixels + Answers::kBytes};
  };
  std::optional<Executor> executor;
  model.load(1, describe,
             [&](const ProgramPlan& program, State& state, Arena& arena) { executor.emplace(program, state, arena); });
  std::vector<float> batch(model.phase().micro_batch * transform.elements());
  std::vector<float> scores(model.phase().micro_batch * pixels * classes);
  std::vector<uint8_t> labels(pixels);

  write_masks(model, inputs, reporter, [&](const internal::Input& input) {
    if (!is_array(input)) refuse_unprepared();
    const InputArray array(input.file(), transform, false);
    File mask = File::open(input.mask_file(), O_WRONLY | O_CREAT | O_TRUNC);
    const std::array shape{array.samples(), transform.height, transform.width};
    write_npy_header(mask, "|u1", std::span(shape).subspan(array.is_single() ? 1 : 0));
    for (int64_t index = 0; index < array.samples(); ++index) {
      array.read(index, batch);
      executor->write(ports::kSamples, std::as_bytes(std::span(batch)));
      executor->read(executor->run(), ports::kPredictions, std::as_writable_bytes(std::span(scores)));
      reporter.count_batch();
      for (int64_t pixel = 0; pixel < pixels; ++pixel) {
        const std::span row = std::span(scores).subspan(pixel * classes, classes);
        labels[pixel] = std::ranges::max_element(row) - row.begin();
      }
      mask.write(std::as_bytes(std::span(labels)));
    }
  });
}

void segment_volumes(SavedModel& model, const Inputs& inputs, Reporter& reporter) {
  const std::optional<v1::DataSpec> preparation = preparation_of(model);
  const Preprocessing preprocessing = volume_preprocessing(preparation.value_or(v1::DataSpec()));
  const auto open = [&](const internal::Input& input) {
    if (!preparation && !is_array(input)) refuse_unprepared();
    return File::open(input.file(), O_RDONLY);
  };
  const auto describe = [&](StateTable& table) {
    int64_t most = 0;
    for (const internal::Input& input : inputs) {
      fault_in(input, [&] {
        most = std::max(most, mask_prediction_bytes(open(input), preprocessing, sliding_windows(model.phase())));
      });
    }
    return SavedModel::Work{prediction_graph(task_of(model.phase()), table), most + Answers::kBytes};
  };
  std::optional<Executor> executor;
  model.load(model.phase().micro_batch, describe,
             [&](const ProgramPlan& program, State& state, Arena& arena) { executor.emplace(program, state, arena); });

  const std::function<void()> on_batch = [&] { reporter.count_batch(); };
  write_masks(model, inputs, reporter, [&](const internal::Input& input) {
    predict_mask(open(input), input.mask_file(), preprocessing, sliding_windows(model.phase()),
                 patch_model(*executor, on_batch));
  });
}

}  // namespace

void predict(const internal::PredictTask& task, int cores, Reporter& reporter) {
  SavedModel model(task.errand(), cores, reporter);
  const Model& kind = model.phase().model;
  if (!kind.segments) return classify(model, task.inputs(), reporter);
  (kind.spatial_axes == 3 ? segment_volumes : segment_images)(model, task.inputs(), reporter);
}

}  // namespace traind
