#include "engine/nn/layers.h"

#include <cmath>

#include "base/error.h"
#include "engine/nn/lora.h"
#include "engine/ops/convolution.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/normalization.h"
#include "engine/ops/view.h"

namespace traind {
namespace {

constexpr double kNormEpsilon = 1e-5;

Initializer as_in_pytorch(int64_t fan_in) { return {Initializer::kUniform, 1 / std::sqrt(fan_in)}; }
Initializer he_normal(int64_t fan) { return {Initializer::kNormal, std::sqrt(2.0 / fan)}; }

// first,[[D,]H,]W,last with the axes of `x`.
Shape filter_shape(Value x, int64_t first, const PerAxis& kernel, int64_t last) {
  Shape shape{first};
  for (int axis = 0; axis < x.shape().rank() - 2; ++axis) {
    shape.push_back(kernel.values[kernel.values.rank() == 1 ? 0 : axis]);
  }
  shape.push_back(last);
  return shape;
}

int64_t fan_in_of(const Shape& filter) { return filter.count() / filter[0]; }

Initializer filter_start(const Shape& filter, int64_t groups, WeightInit init) {
  if (init == WeightInit::kPyTorch) return as_in_pytorch(fan_in_of(filter));
  if (init == WeightInit::kSmallNormal) return {Initializer::kNormal, 0.02};
  return he_normal(init == WeightInit::kHeFanIn ? fan_in_of(filter) : filter.count() / filter.back() / groups);
}

Value declare_filter(const Scope& scope, const Shape& shape, const Initializer& initializer) {
  return scope.declare({"weight", shape, StateRole::kParameter, initializer, /*channels_last=*/true});
}

Value declare_bias(const Scope& scope, int64_t count, const Initializer& initializer = {}) {
  return scope.declare({"bias", {count}, StateRole::kParameter, initializer});
}

Value declare_scale(const Scope& scope, int64_t count, double initial = 1) {
  return scope.declare({"weight", {count}, StateRole::kParameter, {.scale = initial}});
}

// `weight` is [out, in].
Value project(const Scope& scope, Value x, Value weight, Value bias) {
  Shape shape = x.shape();
  const Value rows = reshape(x, {shape.count() / shape.back(), shape.back()});
  shape.back() = weight.shape()[0];
  return reshape(adapted_matmul(scope.network(), rows, transpose(weight)), shape) + bias;
}

Value linear(const Scope& scope, Value x, int64_t out, const Initializer& for_weight, const Initializer& for_bias) {
  const Value weight = scope.declare({"weight", {out, x.shape().back()}, StateRole::kParameter, for_weight});
  return project(scope, x, weight, declare_bias(scope, out, for_bias));
}

// Patches do not overlap, so one copy makes this a matrix product. Three channels are too few for a fast convolution.
Value project_patches(const Scope& scope, Value x, int64_t out, int64_t patch, WeightInit init) {
  const Shape shape = filter_shape(x, out, patch, x.shape().back());
  const int64_t depth = fan_in_of(shape);
  const Initializer start = filter_start(shape, 1, init);
  const Value weight = declare_filter(scope, shape, start);
  const Value bias = declare_bias(scope, out, init == WeightInit::kPyTorch ? start : Initializer{});

  const int64_t samples = x.shape()[0];
  const int64_t down = x.shape()[1] / patch;
  const int64_t across = x.shape()[2] / patch;
  const Value patches = permute(reshape(x, {samples * down, patch, across, depth / patch}), {0, 2, 1, 3});
  return project(scope, reshape(patches, {samples, down * across, depth}), reshape(weight, {out, depth}), bias);
}

// The weights are declared first. Their updates then follow the whole gradient, and do not cut its last pass in two.
Value norm_by_own_moments(const Scope& scope, Value x, const Shape& statistics, double epsilon) {
  const Value scale = declare_scale(scope, x.shape().back());
  const Value shift = declare_bias(scope, x.shape().back());
  return normalize(x, moments(x, statistics), scale, shift, epsilon);
}

Value any_batch_norm(const Scope& scope, Value x, double initial_scale, const std::optional<Moments>& shared) {
  constexpr double kMomentum = 0.1;
  const Scope norm = scope.network().freezing.batch_norms ? scope.frozen() : scope;
  const Shape channels{x.shape().back()};
  const Value scale = declare_scale(norm, channels[0], initial_scale);
  const Value shift = declare_bias(norm, channels[0]);
  const Moments running{norm.declare({"running_mean", channels, StateRole::kStatistic}),
                        norm.declare({"running_var", channels, StateRole::kStatistic, {.scale = 1}})};
  const Value batches = norm.declare({"num_batches_tracked", {}, StateRole::kCounter});
  if (!norm.is_training() || (norm / "running_mean").is_frozen()) {
    return normalize(x, running, scale, shift, kNormEpsilon);
  }

  const int64_t count = x.shape().count() / channels[0];
  if (count == 1) {
    refuse("the batch norm {} would see only one value per channel; use a larger batch or size", norm.path());
  }
  const Moments batch = shared ? *shared : moments(x, channels);
  const auto track = [&](std::string_view name, Value average, Value sample, double weight) {
    const Value kept = average * (1 - kMomentum);
    norm.update_statistic(name, average, kept + sample * weight);
  };
  track("running_mean", running.mean, batch.mean, kMomentum);
  track("running_var", running.variance, batch.variance, kMomentum * count / (count - 1));  // Unbiased.
  norm.count_batches(batches, 1);
  return (shared ? normalize_by_shared : normalize)(x, batch, scale, shift, kNormEpsilon);
}

}  // namespace

Value conv(const Scope& scope, Value x, const ConvLayer& layer) {
  const Shape shape = filter_shape(x, layer.out, layer.kernel, x.shape().back() / layer.groups);
  const Initializer start = filter_start(shape, layer.groups, layer.init);
  Dims padding;
  for (const int64_t side : layer.kernel.values) padding.push_back(side / 2);
  const Value y = adapted_conv(scope.network(), x, declare_filter(scope, shape, start),
                               {.stride = layer.stride, .padding = padding, .groups = layer.groups});
  return layer.bias ? y + declare_bias(scope, layer.out, layer.init == WeightInit::kPyTorch ? start : Initializer{})
                    : y;
}

Value upsampling_conv(const Scope& scope, Value x, int64_t out, const PerAxis& factor) {
  const Shape shape = filter_shape(x, x.shape().back(), factor, out);
  const Initializer start = as_in_pytorch(fan_in_of(shape));
  const Value y = upsampling_conv(x, declare_filter(scope, shape, start));
  return y + declare_bias(scope, out, start);
}

Value patch_embedding(const Scope& scope, Value x, int64_t out, int64_t patch) {
  return project_patches(scope, x, out, patch, WeightInit::kPyTorch);
}

Value patch_conv(const Scope& scope, Value x, int64_t out, int64_t patch, WeightInit init) {
  const Shape grid{x.shape()[0], x.shape()[1] / patch, x.shape()[2] / patch, out};
  for (const int axis : {1, 2}) {
    if (x.shape()[axis] % patch != 0) x = slice(x, axis, 0, grid[axis] * patch);
  }
  return reshape(project_patches(scope, x, out, patch, init), grid);
}

Value linear(const Scope& scope, Value x, int64_t out) {
  const Initializer start = as_in_pytorch(x.shape().back());
  return linear(scope, x, out, start, start);
}

Value linear(const Scope& scope, Value x, int64_t out, const Initializer& weight) {
  return linear(scope, x, out, weight, {});
}

Value batch_norm(const Scope& scope, Value x, double initial_scale) {
  return any_batch_norm(scope, x, initial_scale, std::nullopt);
}

Value batch_norm(const Scope& scope, Value x, const Moments& shared) { return any_batch_norm(scope, x, 1, shared); }

Value instance_norm(const Scope& scope, Value x) {
  return norm_by_own_moments(scope, x, per_sample_and_channel(x.shape()), kNormEpsilon);
}

Value layer_norm(const Scope& scope, Value x, double epsilon) {
  return norm_by_own_moments(scope, x, per_row(x.shape()), epsilon);
}

}  // namespace traind
