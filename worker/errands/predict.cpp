#include <fcntl.h>
#include <fmt/format.h>
#include <strings.h>

#include <cmath>

#include "engine/data/augment.h"
#include "engine/data/formats.h"
#include "engine/data/npy_array.h"
#include "worker/errands/answers.h"
#include "worker/errands/errands.h"
#include "worker/errands/saved_model.h"
#include "worker/spec/data_defaults.h"
#include "worker/spec/task.h"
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
  job.mutable_data()->set_format(segments(job) ? "volumes" : "image_folder");
  return merged_data(usual_data(job, {}), inherited_data(job, recorded));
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
      fault_in(input, [&] { samples += is_array(input) ? samples_in(open_array(input)) : 1; });
      if (is_array(input)) continue;
      folders.push_back(files.emplace_back(input.file()).parent_path());
    }
    if (preparation && (transform_.channels == 1 || transform_.channels == 3)) {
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

  NpyArray open_array(const internal::Input& input) const {
    NpyArray array(File::open(input.file(), O_RDONLY));
    const Shape wanted{transform_.channels, transform_.height, transform_.width};
    const Shape& shape = array.shape();
    if (shape.rank() < 3 || shape.rank() > 4 || !std::equal(wanted.begin(), wanted.end(), shape.end() - 3)) {
      refuse("it has the shape {}, and the model takes {} or several of those", to_string(shape), to_string(wanted));
    }
    if (array.fortran_order()) refuse("it is in Fortran order; save numpy.ascontiguousarray(array) instead");
    return array;
  }

  static int64_t samples_in(const NpyArray& array) { return array.shape().rank() == 4 ? array.shape()[0] : 1; }

  std::span<float> next_sample() {
    return std::span(batch_).subspan(filled_ * transform_.elements(), transform_.elements());
  }

  void add_array(const internal::Input& input, Answers& answers) {
    const NpyArray array = open_array(input);
    const int64_t pixels = transform_.height * transform_.width;
    for (int64_t index = 0; index < samples_in(array); ++index) {
      for (int64_t channel = 0; channel < transform_.channels; ++channel) {
        array.read((index * transform_.channels + channel) * pixels, pixels, &next_sample()[channel],
                   transform_.channels);
      }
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

void segment(SavedModel& model, const Inputs& inputs, Reporter& reporter) {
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

  Answers answers(model.output_names(), reporter);
  const std::function<void()> on_batch = [&] { reporter.count_batch(); };
  for (const internal::Input& input : inputs) {
    v1::Prediction written;
    written.set_path(input.name());
    written.set_mask(input.mask_file());
    const auto write = [&] {
      predict_mask(open(input), input.mask_file(), preprocessing, sliding_windows(model.phase()),
                   patch_model(*executor, on_batch));
    };
    answers.add(fault_in(input, write).value_or(written));
    answers.flush();
  }
}

}  // namespace

void predict(const internal::PredictTask& task, int cores, Reporter& reporter) {
  SavedModel model(task.errand(), cores, reporter);
  segments(model.phase().job) ? segment(model, task.inputs(), reporter) : classify(model, task.inputs(), reporter);
}

}  // namespace traind
