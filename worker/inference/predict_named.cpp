#include "worker/inference/predict_named.h"

#include <fmt/format.h>

#include "base/text.h"
#include "base/utf8.h"
#include "engine/runtime/executor.h"
#include "engine/training/forward.h"
#include "engine/training/own_outputs.h"
#include "worker/config/named_inputs.h"
#include "worker/config/step_config.h"
#include "worker/inference/answers.h"
#include "worker/inference/embeddings.h"
#include "worker/inference/index_errors.h"
#include "worker/inference/named_samples.h"

namespace traind {
namespace {

// A prediction must fit a message beside others. It is held this often on its way.
constexpr int64_t kMostSampleBytes = 2 << 20;
constexpr int64_t kCopies = 3;

class NamedPredictor {
 public:
  NamedPredictor(SavedModel& model, const Ensemble& ensemble, const internal::PredictTask& task, Reporter& reporter)
      : model_(model),
        ensemble_(ensemble),
        reporter_(reporter),
        files_(model.phase(), task.inputs()),
        embeddings_(task.embeddings()) {
    int64_t samples = 0;
    for (const NamedFiles::Group& group : files_.groups()) fault_in(group.files, [&] { samples += open(group).count; });
    if (samples == 0) return;  // Each group gets its fault.
    model.load(is_one_by_one_ ? 1 : samples, std::bind_front(&NamedPredictor::describe, this),
               [&](const ProgramPlan& program, State& state, Arena& arena) {
                 executor_.emplace(program, state, arena);
                 index_errors_.emplace(program, config_for(schema_));
               });
    for (const Field& field : schema_.fields) batch_[field.name].resize(batch_size() * field.type.bytes());
    for (const Field& field : outputs_) results_.emplace_back(batch_size() * field.type.shape.count());
  }

  void run(Answers& answers) {
    for (const NamedFiles::Group& group : files_.groups()) {
      std::optional<v1::Prediction> fault = ensemble_.attempt(group.files, [&] { add(group, answers); });
      if (!fault) continue;
      fault->set_path(group.path);
      waiting_.push_back({std::move(*fault)});
    }
    flush(answers);
  }

 private:
  struct Waiting {
    v1::Prediction prediction;
    // Shared by the samples of one group. Null for an error.
    std::shared_ptr<RunningMean> mean;
  };

  bool has_own_outputs() const { return model_.phase().task.has_own_loss(); }
  int64_t batch_size() const { return model_.phase().inference_batch; }

  StepConfig config_for(const Schema& sample) const {
    StepConfig config = step_config(model_.phase());
    config.batch = batch_of(sample, batch_size());
    return config;
  }

  NamedSamples open(const NamedFiles::Group& group) {
    NamedSamples samples = files_.open(group);
    if (!outputs_.empty() && samples.schema == schema_) return samples;
    // Trying the graph takes too long to repeat for each of many photos.
    if (refused_ && refused_->first == samples.schema) throw Error(refused_->second);
    try {
      settle(samples.schema);
    } catch (const Error& error) {
      refused_.emplace(samples.schema, error);
      throw;
    }
    return samples;
  }

  // The first group that can be predicted for settles the schema and the outputs.
  void settle(const Schema& schema) {
    const StepConfig config = config_for(schema);
    if (schema.fields.empty()) refuse_missing(config);
    check_extents(config, "its arrays differ");
    std::vector<Field> outputs = has_own_outputs() ? own_outputs(config) : logits(config);
    if (!outputs_.empty())
      refuse("its inputs or their shapes are not those of the first samples; predict for it apart");
    schema_ = schema;
    outputs_ = std::move(outputs);
  }

  // Does nothing if none is missing.
  void refuse_missing(const StepConfig& config) const {
    for (const ModelInput& input : config.model->signature.value().inputs) {
      if (field_for(input, config) != nullptr) continue;
      const FormatDef& format = model_.phase().format;
      refuse("it has nothing for the input {:?}; {}", input.name,
             config.batch.has_image()    ? "also name a table that has its columns, and a row for each photo"
             : format.only_feeds_by_name ? "give a table that has its columns"
                                         : fmt::format("give {}.npy in the same folder", input.name));
    }
  }

  std::vector<Field> logits(const StepConfig& config) const {
    if (!config.model->signature.value().has_loss()) refuse_missing(config);
    count_logits(config);  // It refuses shapes that the graph cannot take.
    return {{ports::kPredictions, {DType::kF32, {config.model_options.num_classes}}}};
  }

  // A graph that gives only scalars is run on one sample at a time.
  std::vector<Field> own_outputs(const StepConfig& config) {
    std::vector<Field> outputs = sample_outputs(config);
    const bool has_only_scalars = outputs.empty();
    if (has_only_scalars) {
      for (const std::string& name : scalar_outputs(config)) outputs.push_back({name});
      if (outputs.empty()) refuse_missing(config);
      if (outputs.empty() || config.model->fixed.batch > 1) {
        refuse("{} has no output with the samples first; export it with one", config.model->name);
      }
    }
    if (const int64_t bytes = Schema{outputs}.bytes(); bytes > kMostSampleBytes) {
      refuse("the outputs take {} for each sample, and the limit is {}; export the job to ONNX, and run that",
             format_bytes(bytes), format_bytes(kMostSampleBytes));
    }
    if (outputs_.empty()) is_one_by_one_ = has_only_scalars;
    return outputs;
  }

  SavedModel::Work describe(StateTable& table) {
    const StepConfig config = config_for(schema_);
    const int64_t output_bytes = (batch_size() + kCopies) * (Schema{outputs_}.bytes() + size_of(DType::kF32));
    Graph graph = has_own_outputs() ? outputs_graph(config, outputs_, table) : prediction_graph(config, table);
    embeddings_.add_to(graph, *config.model, batch_size());
    return {std::move(graph), config.batch.bytes() + output_bytes + embeddings_.bytes() + files_.bytes() +
                                  Answers::kBytes + RunningMean::kBytes};
  }

  void add(const NamedFiles::Group& group, Answers& answers) {
    const NamedSamples samples = open(group);
    const auto mean = std::make_shared<RunningMean>(group.files.front()->sums_file(), ensemble_.weights(),
                                                    samples.count * outputs_.front().type.shape.count());
    for (int64_t index = 0; index < samples.count; ++index) {
      Sample sample;
      for (auto& [name, bytes] : batch_) sample.add(name, part_of(bytes, filled_));
      samples.read(index, sample);
      v1::Prediction& prediction = waiting_.emplace_back(Waiting{.mean = mean}).prediction;
      prediction.set_path(group.path);
      prediction.set_index(static_cast<int32_t>(index));
      if (++filled_ == batch_size()) flush(answers);
    }
  }

  template <typename T>
  std::span<T> part_of(std::vector<T>& batch, int64_t place) const {
    const size_t each = batch.size() / batch_size();
    return std::span(batch).subspan(place * each, each);
  }

  void run_batch(Executor& executor) {
    for (const auto& [name, bytes] : batch_) executor.write(name, bytes);
    executor.run();
    for (size_t index = 0; index < outputs_.size(); ++index) {
      const std::string& name = outputs_[index].name;
      executor.read(has_own_outputs() ? output_port(name) : name, std::as_writable_bytes(std::span(results_[index])));
    }
    index_errors_.value().read(executor);
    embeddings_.read(executor);
    reporter_.count_batch();
  }

  void flush(Answers& answers) {
    if (std::exchange(filled_, 0) > 0) run_batch(executor_.value());
    for (int64_t place = 0; auto& [prediction, mean] : waiting_) {
      if (mean) {
        fill_in(prediction, *mean, place++);
        embeddings_.give_next(prediction);
      }
      if (ensemble_.weights().is_last()) answers.add(std::move(prediction));
    }
    waiting_.clear();
  }

  void fill_in(v1::Prediction& prediction, RunningMean& mean, int64_t place) {
    const std::span row = part_of(results_.front(), place);
    const bool has_error = index_errors_.value().report(place, row, prediction);
    mean.add(row);
    if (has_error) return;
    if (!has_own_outputs()) return interpret_row(model_.phase().task, model_.output_names(), row, prediction);
    for (size_t index = 0; index < outputs_.size(); ++index) {
      v1::Output& output = (*prediction.mutable_outputs())[valid_utf8(outputs_[index].name)];
      const Shape& shape = outputs_[index].type.shape;
      const std::span values = part_of(results_[index], place);
      output.mutable_shape()->Assign(shape.begin(), shape.end());
      output.mutable_values()->Assign(values.begin(), values.end());
    }
  }

  SavedModel& model_;
  const Ensemble& ensemble_;
  Reporter& reporter_;
  NamedFiles files_;
  Embeddings embeddings_;
  // Of one sample.
  Schema schema_;
  std::vector<Field> outputs_;
  bool is_one_by_one_ = false;
  std::optional<std::pair<Schema, Error>> refused_;

  std::optional<Executor> executor_;
  std::map<std::string, std::vector<std::byte>> batch_;
  int64_t filled_ = 0;
  // For each of the outputs.
  std::vector<std::vector<float>> results_;
  std::optional<IndexErrors> index_errors_;
  // Those of the samples in `batch_`, with the errors that came between them.
  std::vector<Waiting> waiting_;
};

}  // namespace

void predict_named(SavedModel& model, const Ensemble& ensemble, const internal::PredictTask& task, Reporter& reporter) {
  if (model.phase().task.has_own_loss() && !ensemble.weights().is_alone()) {
    refuse(
        "a graph's own outputs need not mean the same in two jobs, so they cannot be averaged; predict with one job");
  }
  NamedPredictor predictor(model, ensemble, task, reporter);
  Answers answers(model.output_names(), reporter);
  predictor.run(answers);
  answers.flush();
}

}  // namespace traind
