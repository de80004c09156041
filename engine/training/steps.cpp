#include "engine/training/steps.h"

#include "base/error.h"
#include "engine/graph/boundary.h"
#include "engine/nn/dropout.h"
#include "engine/nn/lora.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/loss.h"
#include "engine/ops/reduction.h"
#include "engine/ops/view.h"
#include "engine/optim/loss_scale.h"
#include "engine/passes/autodiff.h"
#include "engine/training/buckets.h"
#include "engine/training/forward.h"
#include "engine/training/index_faults.h"

namespace traind {
namespace {

Value read_scalar(Graph& graph, const char* port) { return input(graph, port, {DType::kI32, {}}); }

Value read_targets(Graph& graph, const StepConfig& config) {
  const Field& field = *config.batch.find(config.task->target);
  return input(graph, field.name, field.type);
}

// A TargetScale in one graph. If that is empty, it changes nothing.
class Scaler {
 public:
  Scaler(Graph& graph, const TargetScale& scale, StateTable& state) {
    if (!scale) return;
    mean_ = constant_row(graph, state, "target_mean", scale.mean);
    std_ = constant_row(graph, state, "target_std", scale.std);
  }

  Value standardised(Value targets) const { return mean_ ? (targets - mean_) / std_ : targets; }
  Value in_target_units(Value outputs) const { return mean_ ? outputs * std_ + mean_ : outputs; }

 private:
  Value mean_;
  Value std_;
};

Loss loss_of(const TaskDef& task, Value outputs, Value targets, const LossOptions& options, StateTable& state) {
  const LossDef& loss = options.name.empty() ? task.losses.front() : *task.find_loss(options.name);
  return loss.build(outputs, targets, options, state);
}

// Deep supervision: each of the `coarser` logits counts half as much as the one before.
Loss supervised_loss(const StepConfig& config, Value outputs, const Values& coarser, Value targets, StateTable& state) {
  Loss loss = loss_of(*config.task, outputs, targets, config.loss, state);
  if (coarser.empty()) return loss;
  double share = 1;
  double total = 1;
  for (const Value logits : coarser) {
    targets = coarser_labels(logits, targets);
    total += share /= 2;
    loss.sum = loss.sum + loss_of(*config.task, logits, targets, config.loss, state).sum * share;
  }
  return {loss.sum / total, loss.weight};
}

Loss task_loss(Network& network, const StepConfig& config) {
  const Value outputs = forward(network, config);
  const Scaler scaler(network.graph, config.target_scale, network.state);
  const Value targets = scaler.standardised(read_targets(network.graph, config));
  return supervised_loss(config, outputs, network.coarser_logits, targets, network.state);
}

void check_freezing(const Network& network, const Model& model) {
  network.freezing.check_against(network.tensors);
  check_adapters(network);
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
  TrainingPass(Graph& graph, const StepConfig& config, StateTable& state, Value first_sample = {})
      : network{graph, state, Mode::kTraining, config.freezing}, step(read_scalar(graph, ports::kStep)) {
    Value first = first_sample ? first_sample : constant(graph, 0);
    if (config.ranks > 1) first = first + cast(read_scalar(graph, ports::kShareBegin), DType::kF32);
    if (config.ranks > 1 && !first_sample) network.unwritten_statistics.emplace();
    network.sample_keys = sample_keys(config.seed, step, first, config.batch.batch_size());
    const Loss each =
        config.task->has_own_loss() ? Loss{own_scores(network, config, {kLossOutput})} : task_loss(network, config);
    check_freezing(network, *config.model);
    loss = mean(each.sum, {});
    if (each.weight) weight = mean(each.weight, {});
    fault = first_fault(graph, config.batch.batch_size());
    graph.set_label("loss");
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
  // The means of the samples' Loss::sum and of any Loss::weight.
  Value loss;
  Value weight;
  // Unset if no index needs checking.
  Value fault;
};

// Unset unless the precision needs one.
Value loss_scale_for(const StepConfig& config, Graph& graph, StateTable& state) {
  return config.precision == DType::kF16 ? declare_loss_scale(graph, state) : Value();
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

Value weight_accumulator(Graph& graph, StateTable& state) {
  return state.declare(graph, {"accumulated_loss_weight", {}, StateRole::kAccumulator});
}

Value fault_accumulator(Graph& graph, StateTable& state) {
  return state.declare(graph, {"accumulated_index_fault", {1, kFaultNumbers}, StateRole::kAccumulator});
}

Value gradient_accumulator(Graph& graph, StateTable& state, const StateSpec& parameter) {
  return state.declare(graph, parameter.companion(parameter.name + ".grad", StateRole::kAccumulator));
}

// Averages a step's values over the ranks, and appends what follows from each mean as it arrives. A weighted loss and
// its gradients are divided by the whole batch's mean weight, which no rank or micro-batch knows by itself.
class Update {
 public:
  // `weight` and `fault` may be unset. Every rank learns of a fault, so none saves the step.
  Update(const StepConfig& config, Value loss, Value weight, Value fault)
      : buckets_(config.ranks, config.bucket_bytes) {
    if (fault)
      buckets_.add(spread_over_ranks(fault, config.ranks), [](Value all) { output(ports::kIndexFaults, all); });
    if (weight) buckets_.add(weight, [this](Value mean) { per_weight_ = reciprocal_or_zero(mean); });
    buckets_.add(loss, [this](Value mean) { output(ports::kLoss, normalised(mean)); });
  }

  // The mean is written to `target`, if that is set.
  void add_statistic(Optimizer& optimizer, const Parameter& statistic, Value target) {
    buckets_.add(statistic.value, [&optimizer, spec = statistic.spec, target](Value mean) {
      if (target) assign(target, mean);
      optimizer.add_statistic({spec, mean});
    });
  }

  void add_gradient(Optimizer& optimizer, const Parameter& parameter, Value gradient) {
    buckets_.add(gradient, [this, &optimizer, parameter](Value mean) { optimizer.add(parameter, normalised(mean)); });
  }

  void finish(Optimizer& optimizer) {
    buckets_.finish();
    optimizer.finish();
  }

 private:
  Value normalised(Value mean) const { return per_weight_ ? mean * per_weight_ : mean; }

  Buckets buckets_;
  Value per_weight_;
};

void output_own_scores(Network& network, const StepConfig& config) {
  const Value scores = own_scores(network, config, config.score_names);
  for (int64_t column = 0; const std::string& name : config.score_names) {
    const Value own = slice(scores, 1, column++, 1);
    output(score_statistic(name), own);
    if (name == kLossOutput) output(ports::kLoss, own);
  }
}

void output_statistics(Network& network, const StepConfig& config) {
  const Value outputs = forward(network, config);
  const Value targets = read_targets(network.graph, config);
  const Scaler scaler(network.graph, config.target_scale, network.state);
  LossOptions unsmoothed = config.loss;
  unsmoothed.label_smoothing = 0;
  const Loss loss = loss_of(*config.task, outputs, scaler.standardised(targets), unsmoothed, network.state);
  output(ports::kLoss, loss.sum);
  if (loss.weight) output(ports::kLossWeight, loss.weight);
  const Value answers = scaler.in_target_units(outputs);
  for (const auto& [name, value] : config.task->statistics(answers, targets, config.loss)) output(name, value);
}

}  // namespace

StepConfig default_step(const Model& model, const ModelOptions& options, const TensorType& images) {
  const TaskDef* task = possible_tasks(model).front();
  const TensorType image{images.dtype, Shape(std::span(images.shape.begin() + 1, images.shape.end()))};
  Schema sample = labelled_image(image, task->target, options.num_classes);
  if (task->has_boxes()) {
    sample.fields.back().type.shape[0] =
        Pyramid(image.shape[0], image.shape[1], model.resolve(options).pyramid).locations();
  }
  return {.model = &model,
          .model_options = options,
          .task = task,
          .batch = batch_of(sample, images.shape[0]),
          .mean = model.spatial_axes == 2 ? model.mean : std::vector{0.5},
          .std = model.spatial_axes == 2 ? model.std : std::vector{0.25},
          .loss = {.gamma = task->losses.front().gamma}};
}

double forward_flops(const Model& model, const ModelOptions& options, const Shape& samples) {
  StateTable state;
  const Graph graph = prediction_graph(default_step(model, options, {DType::kF32, samples}), state);
  double flops = 0;
  for (const Node& node : graph.nodes()) {
    if (node.op->flops != nullptr) flops += node.op->flops(graph.types(node.inputs), node.attributes);
  }
  return flops;
}

Graph training_graph(const StepConfig& config, const OptimizerOptions& options, const Schedule& schedule,
                     StateTable& state) {
  Graph graph;
  const TrainingPass pass(graph, config, state);
  Update update(config, pass.loss, pass.weight, pass.fault);

  const Value loss_scale = loss_scale_for(config, graph, state);
  Optimizer optimizer(options, pass.step, reported_rate(schedule, pass.step), pass.network.layers, state, loss_scale);
  const std::optional<Values>& unwritten = pass.network.unwritten_statistics;
  for (size_t index = 0; const Parameter& statistic : pass.network.statistics) {
    if (config.freezing.statistics) {
      optimizer.add_statistic(statistic);
    } else {
      update.add_statistic(optimizer, statistic, unwritten ? (*unwritten)[index++] : Value());
    }
  }
  pass.backward(pass.loss, loss_scale, std::bind_front(&Update::add_gradient, &update, std::ref(optimizer)));
  update.finish(optimizer);
  return graph;
}

Graph accumulation_graph(const StepConfig& config, int64_t batch, StateTable& state) {
  Graph graph;
  const Value first_sample = cast(read_scalar(graph, ports::kFirstSample), DType::kF32);
  const auto accumulate = [&](Value total, Value term) { assign(total, select(first_sample, total + term, term)); };

  const TrainingPass pass(graph, config, state, first_sample);
  const double fraction = static_cast<double>(config.batch.batch_size()) / static_cast<double>(batch);
  const Value share = pass.loss * fraction;
  accumulate(loss_accumulator(graph, state), share);
  if (pass.weight) accumulate(weight_accumulator(graph, state), pass.weight * fraction);
  if (pass.fault) {
    const Value so_far = fault_accumulator(graph, state);
    assign(so_far, select(first_sample, earlier_fault(so_far, pass.fault), pass.fault));
  }
  pass.backward(share, loss_scale_for(config, graph, state), [&](const Parameter& parameter, Value gradient) {
    accumulate(gradient_accumulator(graph, state, parameter.spec), gradient);
  });
  return graph;
}

Graph update_graph(const StepConfig& config, const OptimizerOptions& options, const Schedule& schedule,
                   StateTable& state) {
  Graph unused;  // The forward pass is built only to learn what it trains.
  const TrainingPass pass(unused, config, state);

  Graph graph;
  const auto in_this_graph = [&](Parameter tensor) {
    graph.set_label(tensor.spec.name);
    tensor.value = state.declare(graph, tensor.spec);
    return tensor;
  };
  const Value step = read_scalar(graph, ports::kStep);
  const Value lr = reported_rate(schedule, step);
  Update update(config, loss_accumulator(graph, state), pass.weight ? weight_accumulator(graph, state) : Value(),
                pass.fault ? fault_accumulator(graph, state) : Value());
  Optimizer optimizer(options, step, lr, pass.network.layers, state, loss_scale_for(config, graph, state));
  for (const Parameter& statistic : pass.network.statistics) {
    const Parameter here = in_this_graph(statistic);
    if (config.freezing.statistics) {
      optimizer.add_statistic(here);
    } else {
      update.add_statistic(optimizer, here, config.ranks > 1 ? here.value : Value());
    }
  }
  for (const Parameter& parameter : pass.network.parameters) {
    const Parameter here = in_this_graph(parameter);
    update.add_gradient(optimizer, here, gradient_accumulator(graph, state, parameter.spec));
  }
  update.finish(optimizer);
  return graph;
}

Graph evaluation_graph(const StepConfig& config, StateTable& state) {
  Graph graph;
  Network network = evaluation_network(graph, config, state);
  if (config.task->has_own_loss()) {
    // Each sample has draws of its own, as for a mask or a diffusion's time, and the same ones in every pass.
    const Value first = read_scalar(graph, ports::kFirstSample);
    network.sample_keys = sample_keys(config.seed, constant(graph, -1), first, config.batch.batch_size());
    output_own_scores(network, config);
  } else {
    output_statistics(network, config);
  }
  output_failed_checks(graph, config);
  return graph;
}

Graph prediction_graph(const StepConfig& config, StateTable& state) {
  Graph graph;
  Network network = evaluation_network(graph, config, state);
  const Value outputs = forward(network, config);
  output(ports::kPredictions, config.task->predict(Scaler(graph, config.target_scale, state).in_target_units(outputs)));
  output_failed_checks(graph, config);
  return graph;
}

}  // namespace traind
