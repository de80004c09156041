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
Values normalize_gradient(const Application& op, const Values& dy) {
  const Shape shared = *broadcast_shapes(op.inputs[kMean].shape(), op.inputs[kScale].shape());
  const Value total = sum(dy[0], shared);
  const Value centred_total = sum(dy[0] * (op.inputs[kX] - op.inputs[kMean]), shared);

  const Value inverse = inverse_deviation(op);
  const Value gain = op.inputs[kScale] * inverse;
  const Value d_mean = -(total * gain);
  const Value d_scale = centred_total * inverse;
  const Value d_variance = d_scale * gain * inverse * -0.5;
  return {dy[0] * gain, d_mean, d_variance, d_scale, total};
}

constexpr OpDef kNormalize{
    .name = "normalize",
    .kind = OpKind::kComposite,
    .infer = infer_normalize,
    .gradient = normalize_gradient,
    .expand = expand_normalize,
};

}  // namespace

Value normalize(Value x, const Moments& moments, Value scale, Value shift, double epsilon) {
  return apply(kNormalize, {x, moments.mean, moments.variance, scale, shift}, epsilon);
}

}  // namespace traind
