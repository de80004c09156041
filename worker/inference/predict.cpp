#include <fmt/format.h>

#include "engine/data/augment.h"
#include "engine/data/photo_set.h"
#include "engine/data/roots.h"
#include "engine/runtime/executor.h"
#include "worker/config/step_config.h"
#include "worker/inference/answers.h"
#include "worker/inference/boxes.h"
#include "worker/inference/embeddings.h"
#include "worker/inference/ensemble.h"
#include "worker/inference/index_errors.h"
#include "worker/inference/input_array.h"
#include "worker/inference/masks.h"
#include "worker/inference/predict_named.h"
#include "worker/inference/queries.h"
#include "worker/inference/saved_model.h"

namespace traind {
namespace {

using Inputs = google::protobuf::RepeatedPtrField<internal::Input>;

// Runs a model that gives one row of outputs a sample, on photos and on arrays.
class RowPredictor {
 public:
  RowPredictor(SavedModel& model, const Ensemble& ensemble, const internal::PredictTask& task, Reporter& reporter)
      : model_(model), ensemble_(ensemble), reporter_(reporter), embeddings_(task.embeddings()) {
    transform_ = plain_transform(model.photo_phase());
    std::vector<std::filesystem::path> files;
    std::vector<std::filesystem::path> folders;
    int64_t samples = 0;
    for (const internal::Input& input : task.inputs()) {
      fault_in(std::array{&input}, [&] { samples += is_array(input.name()) ? open_array(input).samples() : 1; });
      if (is_array(input.name())) continue;
      folders.push_back(files.emplace_back(input.file()).parent_path());
    }
    if (model.knows_preprocessing() && transform_.depth == 0 &&
        (transform_.channels == 1 || transform_.channels == 3)) {
      photos_ = open_photos(DataRoots(folders), files);
    }
    model.load(samples, std::bind_front(&RowPredictor::describe, this),
               [&](const ProgramPlan& program, State& state, Arena& arena) {
                 executor_.emplace(program, state, arena);
                 index_errors_.emplace(program, step_config(model.phase()));
               });
    batch_.resize(model.phase().inference_batch * transform_.elements());
    outputs_.resize(model.phase().inference_batch * outputs_per_sample());
    if (photos_) reader_ = photos_->reader(transform_);
  }

  void run(const Inputs& inputs, Answers& answers) {
    int64_t photo = 0;
    for (const internal::Input& input : inputs) {
      const auto add = [&] { is_array(input.name()) ? add_array(input, answers) : add_photo(input, photo, answers); };
      if (auto fault = ensemble_.attempt(std::array{&input}, add)) waiting_.push_back({std::move(*fault)});
      if (!is_array(input.name())) ++photo;
    }
    flush(answers);
  }

 private:
  struct Waiting {
    v1::Prediction prediction;
    // Shared by the samples of one input. Null for an error.
    std::shared_ptr<RunningMean> mean;
  };

  int64_t outputs_per_sample() const { return model_.phase().job.model().num_classes(); }

  SavedModel::Work describe(StateTable& table) {
    StepConfig config = step_config(model_.phase());
    config.target_scale = {};  // The model file's head has it folded in.
    const int64_t output_bytes = config.batch.batch_size() * outputs_per_sample() * size_of(DType::kF32);
    const int64_t photo_bytes =
        photos_ ? photos_->bytes() + photos_->reader_bytes(transform_, 1) + transform_.elements() : 0;
    Graph graph = prediction_graph(config, table);
    embeddings_.add_to(graph, *config.model, config.batch.batch_size());
    return {std::move(graph), config.batch.bytes() + output_bytes + embeddings_.bytes() + photo_bytes +
                                  Answers::kBytes + RunningMean::kBytes};
  }

  std::shared_ptr<RunningMean> mean_of(const internal::Input& input, int64_t samples) const {
    return std::make_shared<RunningMean>(input.sums_file(), ensemble_.weights(), samples * outputs_per_sample());
  }

  InputArray open_array(const internal::Input& input) const {
    InputArray array(input.file(), transform_, model_.phase().model.takes_rows);
    if (!array.is_float() && model_.phase().data.has_interpolation()) {
      refuse("it holds integers, and the job's images were normalised; give an image file, or normalised floats");
    }
    return array;
  }

  std::span<float> next_sample() {
    return std::span(batch_).subspan(filled_ * transform_.elements(), transform_.elements());
  }

  void add_array(const internal::Input& input, Answers& answers) {
    const InputArray array = open_array(input);
    const std::shared_ptr mean = mean_of(input, array.samples());
    for (int64_t index = 0; index < array.samples(); ++index) {
      array.read(index, next_sample());
      commit_sample(input, index, mean, answers);
    }
  }

  void add_photo(const internal::Input& input, int64_t index, Answers& answers) {
    if (!reader_) refuse_unprepared();
    std::vector<uint8_t> pixels(transform_.elements());
    int32_t label = 0;
    Random unused({0});
    const auto damage = reader_->read(
        index, unused, Sample().add(fields::kImage, std::span(pixels)).add(fields::kLabel, std::span(&label, 1)));
    if (damage) refuse("{}", damage->reason);
    normalise(transform_, pixels, next_sample());
    commit_sample(input, 0, mean_of(input, 1), answers);
  }

  void commit_sample(const internal::Input& input, int64_t index, std::shared_ptr<RunningMean> mean, Answers& answers) {
    v1::Prediction& prediction = waiting_.emplace_back(Waiting{.mean = std::move(mean)}).prediction;
    prediction.set_path(input.name());
    prediction.set_index(index);
    if (++filled_ == model_.phase().inference_batch) flush(answers);
  }

  void flush(Answers& answers) {
    if (std::exchange(filled_, 0) > 0) {
      executor_->write(fields::kImage, std::as_bytes(std::span(batch_)));
      executor_->read(executor_->run(), ports::kPredictions, std::as_writable_bytes(std::span(outputs_)));
      embeddings_.read(*executor_);
      index_errors_.value().read(*executor_);
      reporter_.count_batch();
    }
    std::span<float> outputs = outputs_;
    for (int64_t place = 0; auto& [prediction, mean] : waiting_) {
      if (mean) {
        const std::span row = outputs.first(outputs_per_sample());
        outputs = outputs.subspan(outputs_per_sample());
        const bool has_error = index_errors_.value().report(place++, row, prediction);
        mean->add(row);
        if (ensemble_.weights().is_last() && !has_error)
          interpret_row(model_.phase().task, model_.output_names(), row, prediction);
        embeddings_.give_next(prediction);
      }
      if (ensemble_.weights().is_last()) answers.add(std::move(prediction));
    }
    waiting_.clear();
  }

  SavedModel& model_;
  const Ensemble& ensemble_;
  Reporter& reporter_;
  Embeddings embeddings_;
  Transform transform_;
  // Both are null if the job cannot take photos.
  std::shared_ptr<const Dataset> photos_;
  std::unique_ptr<SampleReader> reader_;
  std::optional<Executor> executor_;
  std::optional<IndexErrors> index_errors_;
  std::vector<float> batch_;
  std::vector<float> outputs_;
  int64_t filled_ = 0;
  // Those of the samples in `batch_`, with the errors that came between them.
  std::vector<Waiting> waiting_;
};

void predict_rows(SavedModel& model, const Ensemble& ensemble, const internal::PredictTask& task, Reporter& reporter) {
  RowPredictor predictor(model, ensemble, task, reporter);
  Answers answers(model.output_names(), reporter);
  predictor.run(task.inputs(), answers);
  answers.flush();
}

}  // namespace

void predict(const internal::PredictTask& task, int cores, Reporter& reporter) {
  const Ensemble ensemble(task);
  SavedModel model(task.query(), cores, reporter);
  if (model.phase().task.has_boxes()) return predict_boxes(model, task, reporter);
  if (model.phase().task.has_masks()) return predict_masks(model, ensemble, task, reporter);
  if (model.phase().model.signature) return predict_named(model, ensemble, task, reporter);
  predict_rows(model, ensemble, task, reporter);
}

}  // namespace traind
