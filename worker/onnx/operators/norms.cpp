#include "base/error.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/normalization.h"
#include "engine/ops/reduction.h"
#include "engine/ops/view.h"
#include "worker/onnx/operators/operators.h"

namespace traind::onnx {
namespace {

double epsilon_of(const Call& call) { return call.number("epsilon", 1e-5); }

Integers axes_from(int first, int rank) {
  Integers axes;
  for (int axis = first; axis < rank; ++axis) axes.push_back(axis);
  return axes;
}

// A list that broadcasts along axis 1 of a tensor of `rank` axes.
Tensor per_channel(const Tensor& list, int rank) {
  Shape shape = Shape::filled(std::max(rank - 1, 1), 1);
  shape[0] = list.shape().count();
  return list.reshaped(shape);
}

// Returns `a` and `b` as operands for `x`, broadcast to one shape.
std::pair<Value, Value> operand_pair(Emitter& emit, const Tensor& x, const Tensor& a, const Tensor& b) {
  if (!broadcasts_to(a.shape(), x.shape()) || !broadcasts_to(b.shape(), x.shape())) {
    refuse("{} and {} do not broadcast to {}", to_string(a.shape()), to_string(b.shape()), to_string(x.shape()));
  }
  const Value first = emit.operand(a, x.order());
  const Value second = emit.operand(b, x.order());
  const Shape shape = *broadcast_shapes(first.shape(), second.shape());
  return {broadcast(first, shape), broadcast(second, shape)};
}

// `data` is the value of `x`.
Moments moments_over(Value data, const Tensor& x, const Integers& axes) {
  Shape statistics = x.shape();
  for (const int64_t axis : axes) statistics[x.axis(axis)] = 1;
  return moments(data, permuted(statistics, x.order()));
}

Tensors batch_norm(const Call& call) {
  Emitter& emit = call.emit();
  const Tensor& x = call.input(0);
  const auto channels = [&](size_t input) { return per_channel(call.input(input), x.rank()); };
  const Value data = emit.value(x);
  const auto [scale, shift] = operand_pair(emit, x, channels(1), channels(2));
  const auto [mean, variance] = operand_pair(emit, x, channels(3), channels(4));
  const bool tracks = call.importer().trains(call.operation());
  // A norm without running statistics, as in weight standardisation, must use the batch's.
  const bool has_none = call.input(3).is_constant() && is_marked_training(call.operation());
  if (!tracks && !has_none) {
    return {Tensor::stored_as(normalize(data, {mean, variance}, scale, shift, epsilon_of(call)), x.order())};
  }

  Shape statistics = Shape::filled(x.rank(), 1);
  statistics[x.position_of(x.axis(1))] = x.shape()[1];
  const int64_t count = x.shape().count() / statistics.count();
  if (count == 1) refuse("it would see only one value per channel; use a larger batch or size");
  const Moments batch = moments(data, without_leading_ones(statistics));
  if (tracks) {
    const double kept = call.number("momentum", 0.9);
    const auto track = [&](size_t input, Value average, Value sample, double weight) {
      const Value faded = average * kept;
      call.importer().update_statistic(call.name_of(input), faded + sample * weight);
    };
    track(3, mean, batch.mean, 1 - kept);
    track(4, variance, batch.variance, (1 - kept) * count / (count - 1));  // Unbiased, as in PyTorch.
  }
  return {Tensor::stored_as(normalize(data, batch, scale, shift, epsilon_of(call)), x.order())};
}

Tensors layer_norm(const Call& call) {
  const Tensor& x = call.input(0);
  const Integers axes = axes_from(x.axis(call.integer("axis", -1)), x.rank());
  const Tensor y = normalized(call.emit(), x, axes, call.input(1), call.input(2, 0), epsilon_of(call));
  if (call.operation().outputs.size() == 1) return {y};
  const auto [mean, variance] = moments_over(call.emit().value(x), x, axes);
  return {y, Tensor::stored_as(mean, x.order()), Tensor::stored_as(1.0 / sqrt(variance + epsilon_of(call)), x.order())};
}

Tensors rms_norm(const Call& call) {
  const Tensor& x = call.input(0);
  Shape statistics = x.shape();
  for (int axis = x.axis(call.integer("axis", -1)); axis < x.rank(); ++axis) statistics[axis] = 1;
  const Value data = call.emit().value(x);
  const Value inverse = 1.0 / sqrt(mean(data * data, permuted(statistics, x.order())) + epsilon_of(call));
  return {call.emit().multiply(Tensor::stored_as(data * inverse, x.order()), call.input(1))};
}

Tensors instance_norm(const Call& call) {
  const Tensor& x = call.input(0);
  return {normalized(call.emit(), x, axes_from(x.axis(2), x.rank()), per_channel(call.input(1), x.rank()),
                     per_channel(call.input(2), x.rank()), epsilon_of(call))};
}

Tensors group_norm(const Call& call) {
  return {group_normalized(call.emit(), call.input(0), call.integer("num_groups"), call.input(1), call.input(2),
                           epsilon_of(call))};
}

}  // namespace

bool is_marked_training(const Operation& norm) {
  const auto mode = norm.numbers.find("training_mode");
  return mode != norm.numbers.end() ? mode->second.uniform() == 1.0 : norm.outputs.size() > 1;
}

Tensor normalized(Emitter& emit, const Tensor& x, const Integers& axes, const Tensor& scale, const Tensor& shift,
                  double epsilon) {
  const Value data = emit.value(x);
  const auto [gain, offset] = operand_pair(emit, x, scale, shift);
  return Tensor::stored_as(normalize(data, moments_over(data, x, axes), gain, offset, epsilon), x.order());
}

Tensor group_normalized(Emitter& emit, const Tensor& x, int64_t groups, const Tensor& scale, const Tensor& shift,
                        double epsilon) {
  const int64_t channels = x.shape()[x.axis(1)];
  if (groups < 1 || channels % groups != 0) refuse("{} channels have no {} equal groups", channels, groups);
  const Tensor grouped = x.reshaped({x.shape()[0], groups, channels / groups, count_between(x.shape(), 2, x.rank())});
  const auto by_group = [&](const Tensor& list) { return list.reshaped({groups, list.shape().count() / groups, 1}); };
  return normalized(emit, grouped, {2, 3}, by_group(scale), by_group(shift), epsilon).reshaped(x.shape());
}

std::vector<Operator> norm_operators() {
  return {
      {"BatchNormalization", batch_norm},       {"LayerNormalization", layer_norm}, {"RMSNormalization", rms_norm},
      {"InstanceNormalization", instance_norm}, {"GroupNormalization", group_norm},
  };
}

}  // namespace traind::onnx
