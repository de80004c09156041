#include "engine/training/steps.h"

#include "base/error.h"
#include "engine/graph/boundary.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/loss.h"
#include "engine/ops/reduction.h"
#include "engine/optim/loss_scale.h"
#include "engine/passes/autodiff.h"

namespace traind {
namespace {

// A tensor that broadcasts `values` over the channels.
Value per_channel(Graph& graph, const std::vector<double>& values, int64_t channels) {
  if (values.size() != 1 && std::ssize(values) != channels) {
    refuse("the mean and std need 1 or {} values, not {}", channels, values.size());
  }
  Value result = constant(graph, values[0]);
  for (int64_t channel = 1; channel < std::ssize(values); ++channel) {
    const Value is_channel = equal(iota(graph, channels), constant(graph, static_cast<double>(channel)));
    result = select(is_channel, constant(graph, values[channel]), result);
  }
  return result;
}

Value read_samples(Graph& graph, const Task& task) {
  const Value samples = input(graph, ports::kSamples, task.samples);
  if (is_float(samples.dtype())) return samples;
  const int64_t channels = task.samples.shape.back();
  const Value offset = per_channel(graph, task.mean, channels) * 255;
  const Value gain = (1.0 / 255) / per_channel(graph, task.std, channels);
  return (cast(samples, DType::kF32) - offset) * gain;
}

struct ForwardPass {
  Value predictions;
  Value targets;
  Value losses;  // By sample.
};

ForwardPass forward(Network& network, const Task& task, double label_smoothing) {
  Graph& graph = network.graph;
  graph.set_label("data");
  const Value predictions = task.model->forward(Scope(network), read_samples(graph, task), task.model_options);
  graph.set_label("loss");
  if (task.loss == Loss::kMeanSquaredError) {
    const Value targets = input(graph, ports::kTargets, predictions.type());
    return {predictions, targets, mean_squared_error(predictions, targets)};
  }
  const Value labels = input(graph, ports::kTargets, {DType::kI32, {task.samples.shape[0]}});
  return {predictions, labels, cross_entropy(predictions, labels, label_smoothing)};
}

}  // namespace

Graph training_graph(const Task& task, const OptimizerOptions& optimizer, const Schedule& schedule, StateTable& state) {
  Graph graph;
  Network network{graph, state, Mode::kTraining};
  const Value loss = mean(forward(network, task, task.label_smoothing).losses, {});
  output(ports::kLoss, loss);

  graph.set_label("optimizer");
  const Value lr = learning_rate(schedule, input(graph, ports::kStep, {DType::kI32, {}}));
  output(ports::kLr, lr);

  const std::vector<Parameter>& parameters = network.parameters;
  Values weights;
  for (const Parameter& parameter : parameters) weights.push_back(parameter.value);
  if (task.precision == DType::kF16) {
    const ScaledGradients scaled = differentiate_scaled(loss, weights, state);
    const Update update = begin_updates(optimizer, lr, state, scaled.all_finite);
    for (size_t i = 0; i < parameters.size(); ++i) update(parameters[i], scaled.gradients[i] * scaled.inverse_scale);
  } else {
    const Update update = begin_updates(optimizer, lr, state);
    differentiate(loss, weights, [&](size_t i, Value gradient) { update(parameters[i], gradient); });
  }
  return graph;
}

Graph evaluation_graph(const Task& task, StateTable& state) {
  Graph graph;
  Network network{graph, state, Mode::kEvaluation};
  const ForwardPass pass = forward(network, task, 0);
  output(ports::kLoss, pass.losses);
  if (task.loss == Loss::kCrossEntropy) output(ports::kRank, label_rank(pass.predictions, pass.targets));
  return graph;
}

}  // namespace traind
