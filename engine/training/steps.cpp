#include "engine/training/steps.h"

#include "base/error.h"
#include "engine/graph/boundary.h"
#include "engine/nn/dropout.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/loss.h"
#include "engine/ops/reduction.h"
#include "engine/ops/view.h"
#include "engine/optim/loss_scale.h"
#include "engine/passes/autodiff.h"
#include "engine/passes/narrow.h"
#include "engine/training/buckets.h"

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

Value read_scalar(Graph& graph, const char* port) { return input(graph, port, {DType::kI32, {}}); }

Value forward(Network& network, const Task& task) {
  const Model& model = *task.model;
  if (task.samples.shape.rank() != model.spatial_axes + 2) {
    refuse("{} takes {}, and the samples have {} spatial axes", model.name,
           model.spatial_axes == 3 ? "volumes" : "images", task.samples.shape.rank() - 2);
  }
  network.graph.set_label("data");
  ModelOptions options = model.resolve(task.model_options);
  options.gives_logits = task.loss != Loss::kMeanSquaredError;
  const Value outputs = narrow(model.forward(Scope(network), read_samples(network.graph, task), options));
  network.graph.set_label("loss");
  return outputs;
}

Value read_targets(const Task& task, Value outputs) {
  const Shape& shape = outputs.shape();
  const bool is_dense = task.loss == Loss::kMeanSquaredError || is_float(task.targets);
  if (is_dense && task.loss == Loss::kDiceAndCrossEntropy) refuse("the Dice loss needs integer labels");
  const TensorType labels{task.targets, Shape(std::span(shape.begin(), shape.end() - 1))};
  return input(outputs.graph(), ports::kTargets, is_dense ? outputs.type() : labels);
}

// [samples, 1].
Value sample_losses(Loss loss, Value outputs, Value targets, double smoothing) {
  if (loss == Loss::kDiceAndCrossEntropy) return dice_and_cross_entropy(outputs, targets, smoothing);
  const Value rows =
      loss == Loss::kCrossEntropy ? cross_entropy(outputs, targets, smoothing) : mean_squared_error(outputs, targets);
  const int64_t samples = rows.shape()[0];
  return mean(reshape(rows, {samples, rows.shape().count() / samples}), {samples, 1});
}

void check_freezing(const Network& network, const Model& model) {
  network.freezing.check_against(network.tensors);
  const auto is_statistic = [&](const std::string& name) {
    return network.state.find(name)->role == StateRole::kStatistic;
  };
  if (network.freezing.batch_norms && std::ranges::none_of(network.tensors, is_statistic)) {
    refuse("model.freeze_norm: {} has no batch norms; name its norms in model.freeze instead", model.name);
  }
  if (network.parameters.empty())
    refuse("the frozen tensors leave nothing to train; unfreeze at least {}",
           model.head.empty() ? "one layer" : model.head);
}

// The forward pass of training. With `first_sample` unset, the samples are all of their rank's share.
struct TrainingPass {
  TrainingPass(Graph& graph, const Task& task, StateTable& state, Value first_sample = {})
      : network{graph, state, Mode::kTraining, task.freezing}, step(read_scalar(graph, ports::kStep)) {
    Value first = first_sample ? first_sample : constant(graph, 0);
    if (task.ranks > 1) first = first + cast(read_scalar(graph, ports::kShareBegin), DType::kF32);
    if (task.ranks > 1 && !first_sample) network.unwritten_statistics.emplace();
    network.sample_keys = sample_keys(task.seed, step, first, task.samples.shape[0]);
    const Value outputs = forward(network, task);
    check_freezing(network, *task.model);
    loss = mean(sample_losses(task.loss, outputs, read_targets(task, outputs), task.label_smoothing), {});
  }

  // Calls on_ready(parameter, gradient) as each gradient of `objective` is complete.
  template <typename OnReady>
  void backward(Value objective, Value loss_scale, OnReady on_ready) const {
    Values weights;
    for (const Parameter& parameter : network.parameters) weights.push_back(parameter.value);
    differentiate(loss_scale ? objective * loss_scale : objective, weights,
                  [&](size_t index, Value gradient) { on_ready(network.parameters[index], gradient); });
  }

  Network network;
  Value step;
  Value loss;
};

// Unset unless the task needs one.
Value loss_scale_for(const Task& task, Graph& graph, StateTable& state) {
  return task.precision == DType::kF16 ? declare_loss_scale(graph, state) : Value();
}

Value reported_rate(const Schedule& schedule, Value step) {
  step.graph().set_label("optimizer");
  const Value lr = learning_rate(schedule, step);
  output(ports::kLr, lr);
  return lr;
}

Value loss_accumulator(Graph& graph, StateTable& state) {
  return state.declare(graph, {"accumulated_loss", {}, StateRole::kAccumulator});
}

Value gradient_accumulator(Graph& graph, StateTable& state, const StateSpec& parameter) {
  return state.declare(graph, parameter.companion(parameter.name + ".grad", StateRole::kAccumulator));
}

// These three append what follows from the ranks' means.
void report_loss(Buckets& buckets, Value loss) {
  buckets.add(loss, [](Value mean) { output(ports::kLoss, mean); });
}

// The mean is written to `target`, if that is set.
void track_statistic(Buckets& buckets, Optimizer& optimizer, const Parameter& statistic, Value target) {
  buckets.add(statistic.value, [&optimizer, spec = statistic.spec, target](Value mean) {
    if (target) assign(target, mean);
    optimizer.add_statistic({spec, mean});
  });
}

void update_parameter(Buckets& buckets, Optimizer& optimizer, const Parameter& parameter, Value gradient) {
  buckets.add(gradient, [&optimizer, parameter](Value mean) { optimizer.add(parameter, mean); });
}

}  // namespace

Graph training_graph(const Task& task, const OptimizerOptions& options, const Schedule& schedule, StateTable& state) {
  Graph graph;
  const TrainingPass pass(graph, task, state);
  Buckets buckets(task.ranks, task.bucket_bytes);
  report_loss(buckets, pass.loss);

  const Value loss_scale = loss_scale_for(task, graph, state);
  Optimizer optimizer(options, pass.step, reported_rate(schedule, pass.step), pass.network.layers, state, loss_scale);
  const std::optional<Values>& unwritten = pass.network.unwritten_statistics;
  for (size_t index = 0; const Parameter& statistic : pass.network.statistics) {
    if (task.freezing.statistics) {
      optimizer.add_statistic(statistic);
    } else {
      track_statistic(buckets, optimizer, statistic, unwritten ? (*unwritten)[index++] : Value());
    }
  }
  pass.backward(pass.loss, loss_scale, std::bind_front(update_parameter, std::ref(buckets), std::ref(optimizer)));
  buckets.finish();
  optimizer.finish();
  return graph;
}

Graph accumulation_graph(const Task& task, int64_t batch, StateTable& state) {
  Graph graph;
  const Value first_sample = cast(read_scalar(graph, ports::kFirstSample), DType::kF32);
  const auto accumulate = [&](Value total, Value term) { assign(total, select(first_sample, total + term, term)); };

  const TrainingPass pass(graph, task, state, first_sample);
  const Value share = pass.loss * (static_cast<double>(task.samples.shape[0]) / static_cast<double>(batch));
  accumulate(loss_accumulator(graph, state), share);
  pass.backward(share, loss_scale_for(task, graph, state), [&](const Parameter& parameter, Value gradient) {
    accumulate(gradient_accumulator(graph, state, parameter.spec), gradient);
  });
  return graph;
}

Graph update_graph(const Task& task, const OptimizerOptions& options, const Schedule& schedule, StateTable& state) {
  Graph unused;  // The forward pass is built only to learn what it trains.
  const TrainingPass pass(unused, task, state);

  Graph graph;
  const auto in_this_graph = [&](Parameter tensor) {
    graph.set_label(tensor.spec.name);
    tensor.value = state.declare(graph, tensor.spec);
    return tensor;
  };
  const Value step = read_scalar(graph, ports::kStep);
  const Value lr = reported_rate(schedule, step);
  Buckets buckets(task.ranks, task.bucket_bytes);
  report_loss(buckets, loss_accumulator(graph, state));
  Optimizer optimizer(options, step, lr, pass.network.layers, state, loss_scale_for(task, graph, state));
  for (const Parameter& statistic : pass.network.statistics) {
    const Parameter here = in_this_graph(statistic);
    if (task.freezing.statistics) {
      optimizer.add_statistic(here);
    } else {
      track_statistic(buckets, optimizer, here, task.ranks > 1 ? here.value : Value());
    }
  }
  for (const Parameter& parameter : pass.network.parameters) {
    const Parameter here = in_this_graph(parameter);
    update_parameter(buckets, optimizer, here, gradient_accumulator(graph, state, parameter.spec));
  }
  buckets.finish();
  optimizer.finish();
  return graph;
}

Graph evaluation_graph(const Task& task, StateTable& state) {
  Graph graph;
  Network network{graph, state, Mode::kEvaluation};
  const Value outputs = forward(network, task);
  const Value targets = read_targets(task, outputs);
  output(ports::kLoss, sample_losses(task.loss, outputs, targets, 0));
  if (is_float(targets.dtype())) return graph;
  task.model->segments ? output(ports::kDice, dice_scores(outputs, targets))
                       : output(ports::kRank, label_rank(outputs, targets));
  return graph;
}

Graph prediction_graph(const Task& task, StateTable& state) {
  Graph graph;
  Network network{graph, state, Mode::kEvaluation};
  const Value outputs = forward(network, task);
  output(ports::kPredictions, task.loss == Loss::kMeanSquaredError ? outputs : exp(log_softmax(outputs)));
  return graph;
}

}  // namespace traind
