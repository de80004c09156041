#include "engine/nn/layers.h"

#include <cmath>

#include "base/error.h"
#include "engine/graph/boundary.h"
#include "engine/ops/convolution.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/matmul.h"
#include "engine/ops/normalization.h"
#include "engine/ops/view.h"

namespace traind {

Value conv(const Scope& scope, Value x, const ConvLayer& layer) {
  Shape shape = Shape::filled(x.shape().rank(), layer.kernel);
  shape[0] = layer.out;
  shape.back() = x.shape().back();
  const int64_t fan_out = shape.count() / shape.back();
  const Value weight = scope.declare({.name = "weight",
                                      .shape = shape,
                                      .role = StateRole::kParameter,
                                      .initializer = {Initializer::kNormal, std::sqrt(2.0 / fan_out)},
                                      .channels_last = true});
  return conv(x, weight, {.stride = layer.stride, .padding = layer.kernel / 2});
}

Value batch_norm(const Scope& scope, Value x, double initial_scale) {
  constexpr double kEpsilon = 1e-5;
  constexpr double kMomentum = 0.1;
  const Shape channels{x.shape().back()};
  const Value scale = scope.declare({"weight", channels, StateRole::kParameter, {.scale = initial_scale}});
  const Value shift = scope.declare({"bias", channels, StateRole::kParameter});
  const Moments running{scope.declare({"running_mean", channels, StateRole::kStatistic}),
                        scope.declare({"running_var", channels, StateRole::kStatistic, {.scale = 1}})};
  const Value batches = scope.declare({"num_batches_tracked", {}, StateRole::kCounter});
  if (!scope.is_training()) return normalize(x, running, scale, shift, kEpsilon);

  const int64_t count = x.shape().count() / channels[0];
  if (count == 1) {
    refuse("the batch norm {} would see only one value per channel; use a larger batch or size", scope.path());
  }
  const Moments batch = moments(x, channels);
  const auto track = [](Value average, Value sample, double weight) {
    const Value kept = average * (1 - kMomentum);
    assign(average, kept + sample * weight);
  };
  track(running.mean, batch.mean, kMomentum);
  track(running.variance, batch.variance, kMomentum * count / (count - 1));  // The running variance is unbiased.
  assign(batches, batches + 1);
  return normalize(x, batch, scale, shift, kEpsilon);
}

Value linear(const Scope& scope, Value x, int64_t out) {
  const int64_t in = x.shape().back();
  const Initializer initializer{Initializer::kUniform, 1 / std::sqrt(in)};
  const Value weight = scope.declare({"weight", {out, in}, StateRole::kParameter, initializer});
  const Value bias = scope.declare({"bias", {out}, StateRole::kParameter, initializer});
  return matmul(x, transpose(weight)) + bias;
}

}  // namespace traind
