#include "engine/ops/normalization.h"

#include "base/error.h"
#include "engine/ops/elementwise.h"

namespace traind {
namespace {

enum Input { kX, kMean, kVariance, kScale, kShift };

Types infer_normalize(const Types& inputs, const std::any& /*attributes*/) {
  for (const TensorType& input : inputs) {
    if (!broadcasts_to(input.shape, inputs[kX].shape)) refuse("the statistics and weights must broadcast to the input");
  }
  if (inputs[kMean] != inputs[kVariance] || inputs[kScale] != inputs[kShift]) {
    refuse("the mean must match the variance, and the scale the shift");
  }
  return {{common_float_type(inputs), inputs[kX].shape}};
}

Value inverse_deviation(const Application& op) { return 1.0 / sqrt(op.inputs[kVariance] + op.get<double>()); }

// The mean is subtracted first: folding it into the shift would cancel digits where it is large.
Values expand_normalize(const Application& op) {
  const Value gain = op.inputs[kScale] * inverse_deviation(op);
  return {(op.inputs[kX] - op.inputs[kMean]) * gain + op.inputs[kShift]};
}

// Four of the five gradients follow from two sums, which for a batch norm take one pass over the input.
Values gradient_from_shared_sums(const Application& op, const Values& dy, const Shape& shared) {
  const Value total = sum(dy[0], shared);
  const Value centred_total = sum(dy[0] * (op.inputs[kX] - op.inputs[kMean]), shared);

  const Value inverse = inverse_deviation(op);
  const Value gain = op.inputs[kScale] * inverse;
  const Value d_mean = -(total * gain);
  const Value d_scale = centred_total * inverse;
  const Value d_variance = d_scale * gain * inverse * -0.5;
  return {dy[0] * gain, d_mean, d_variance, d_scale, total};
}

// A layer norm's statistics and weights vary along different axes, so each pair has sums of its own. That makes two
// passes, and what both need is computed in both, so that nothing of the input's size is stored between them.
Values gradient_from_crossed_sums(const Application& op, const Values& dy) {
  const auto scaled = [&] { return dy[0] * op.inputs[kScale]; };
  const auto centred = [&] { return op.inputs[kX] - op.inputs[kMean]; };
  const Value inverse = inverse_deviation(op);

  const Value first_scaled = scaled();
  const Value total = sum(first_scaled, inverse.shape());
  const Value centred_total = sum(first_scaled * centred(), inverse.shape());
  const Value d_mean = -(total * inverse);
  const Value d_variance = centred_total * inverse * inverse * inverse * -0.5;

  const Value d_scale = sum(centred() * inverse * dy[0], op.inputs[kScale].shape());
  const Value d_shift = sum(dy[0], op.inputs[kShift].shape());
  return {scaled() * inverse, d_mean, d_variance, d_scale, d_shift};
}

Values normalize_gradient(const Application& op, const Values& dy) {
  const Shape shared = *broadcast_shapes(op.inputs[kMean].shape(), op.inputs[kScale].shape());
  const bool is_full_size = shared.count() == dy[0].shape().count();
  return is_full_size ? gradient_from_crossed_sums(op, dy) : gradient_from_shared_sums(op, dy, shared);
}

// Nothing here reads a sum, so the sums and the input's gradient fuse.
Values rescale_gradient(const Application& op, const Values& dy) {
  const Value dx = dy[0] * op.inputs[2];
  const Shape& channels = op.inputs[kMean].shape();
  return {dx, sum(-dx, channels), sum(dy[0] * (op.inputs[kX] - op.inputs[kMean]), channels), sum(dy[0], channels)};
}

// x, mean, gain, shift -> (x - mean) * gain + shift. As separate ops, their gradients would keep x - mean.
constexpr OpDef kRescale{
    .name = "rescale",
    .kind = OpKind::kComposite,
    .infer = [](const Types& inputs, const std::any&) { return Types{{common_float_type(inputs), inputs[kX].shape}}; },
    .gradient = rescale_gradient,
    .expand =
        [](const Application& op) { return Values{(op.inputs[kX] - op.inputs[kMean]) * op.inputs[2] + op.inputs[3]}; },
};

}  // namespace

const OpDef kNormalize{
    .name = "normalize",
    .kind = OpKind::kComposite,
    .infer = infer_normalize,
    .gradient = normalize_gradient,
    .expand = expand_normalize,
};

Value normalize(Value x, const Moments& moments, Value scale, Value shift, double epsilon) {
  return apply(kNormalize, {x, moments.mean, moments.variance, scale, shift}, epsilon);
}

Value normalize_by_shared(Value x, const Moments& moments, Value scale, Value shift, double epsilon) {
  return apply(kRescale, {x, moments.mean, scale / sqrt(moments.variance + epsilon), shift});
}

}  // namespace traind
