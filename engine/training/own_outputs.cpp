#include "engine/training/own_outputs.h"

#include "engine/graph/boundary.h"
#include "engine/training/forward.h"
#include "engine/training/index_faults.h"

namespace traind {
namespace {

constexpr int64_t kTrialBatch = 3;

// One evaluation pass over this many samples, or over as many as the graph has fixed.
struct Trial {
  Trial(StepConfig config, int64_t wanted)
      : samples(config.model->fixed.batch > 0 ? config.model->fixed.batch : wanted) {
    config.batch = config.batch.with_batch_size(samples);
    Network network = evaluation_network(graph, config, state);
    outputs = run_signature(network, config);
  }

  // One sample's part of an output. Its first axis may also hold several rows for each sample.
  std::optional<Shape> sample_shape(size_t output) const {
    if (!outputs[output]) return std::nullopt;
    Shape shape = outputs[output].shape();
    if (shape.rank() == 0 || shape[0] % samples != 0) return std::nullopt;
    shape[0] /= samples;
    return shape[0] > 1 ? shape : Shape(std::span(shape.begin() + 1, shape.end()));
  }

  int64_t samples;
  Graph graph;
  StateTable state;
  Values outputs;
};

}  // namespace

int64_t count_logits(StepConfig config) {
  const int64_t fixed = config.model->fixed.batch;
  config.batch = config.batch.with_batch_size(fixed > 0 ? fixed : kTrialBatch);
  config.model_options.num_classes = 0;
  Graph graph;
  StateTable state;
  Network network = evaluation_network(graph, config, state);
  return forward(network, config).shape().back();
}

std::vector<std::string> scalar_outputs(const StepConfig& config) {
  const Trial trial(config, kTrialBatch);
  std::vector<std::string> names;
  for (size_t index = 0; const std::string& name : config.model->signature->outputs) {
    const Value output = trial.outputs[index++];
    if (output && (output.shape().count() == 1 || name == kLossOutput)) names.push_back(name);
  }
  return names;
}

std::vector<Field> sample_outputs(const StepConfig& config) {
  const Trial small(config, kTrialBatch);
  const Trial large(config, kTrialBatch + 1);
  std::vector<Field> outputs;
  for (size_t index = 0; index < small.outputs.size(); ++index) {
    const std::optional<Shape> shape = small.sample_shape(index);
    if (!shape || shape != large.sample_shape(index)) continue;
    outputs.push_back({config.model->signature->outputs[index], {DType::kF32, *shape}});
  }
  return outputs;
}

// Some value then grows with the square of the batch.
bool compares_samples(const StepConfig& config) {
  const Trial small(config, kTrialBatch);
  const Trial large(config, 2 * kTrialBatch);
  if (small.graph.value_count() != large.graph.value_count()) return false;
  for (ValueId id = 0; id < small.graph.value_count(); ++id) {
    if (large.graph.type(id).shape.count() > 3 * small.graph.type(id).shape.count()) return true;
  }
  return false;
}

Graph outputs_graph(const StepConfig& config, const std::vector<Field>& outputs, StateTable& state) {
  Graph graph;
  Network network = evaluation_network(graph, config, state);
  const Values values = run_signature(network, config);
  const std::vector<std::string>& names = config.model->signature->outputs;
  for (const Field& field : outputs) {
    output(output_port(field.name), values.at(std::ranges::find(names, field.name) - names.begin()));
  }
  output_failed_checks(graph, config);
  return graph;
}

}  // namespace traind
