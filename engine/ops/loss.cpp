#include "engine/ops/loss.h"

#include "base/error.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/reduction.h"
#include "engine/ops/view.h"

namespace traind {
namespace {

Value row_sum(Value x) { return sum(x, per_row(x.shape())); }

Values expand_log_softmax(const Application& op) {
  const Value shifted = op.inputs[0] - max(op.inputs[0], per_row(op.inputs[0].shape()));
  return {shifted - log(row_sum(exp(shifted)))};
}

Values log_softmax_gradient(const Application& op, const Values& dy) {
  const Value total = row_sum(dy[0]);
  return {dy[0] - exp(op.outputs[0]) * total};
}

constexpr OpDef kLogSoftmax{
    .name = "log_softmax",
    .kind = OpKind::kComposite,
    .infer = [](const Types& inputs, const std::any&) { return Types{{common_float_type(inputs), inputs[0].shape}}; },
    .gradient = log_softmax_gradient,
    .expand = expand_log_softmax,
};

// The two sides of any comparison between a row's label and each class.
struct LabelsAndClasses {
  LabelsAndClasses(Value logits, Value integer_labels)
      : labels(cast(reshape(integer_labels, per_row(logits.shape())), logits.dtype())),
        classes(iota(logits.graph(), logits.shape().back(), logits.dtype())) {}

  Value labels;
  Value classes;
};

}  // namespace

Value log_softmax(Value logits) { return apply(kLogSoftmax, {logits}); }

Value cross_entropy(Value logits, Value labels, double smoothing) {
  const LabelsAndClasses sides(logits, labels);
  const Value log_probabilities = log_softmax(logits);
  const double floor = smoothing / static_cast<double>(logits.shape().back());
  const Value expected = equal(sides.labels, sides.classes) * (1 - smoothing) + floor;
  return -row_sum(expected * log_probabilities);
}

Value mean_squared_error(Value predictions, Value targets) {
  if (predictions.shape() != targets.shape()) {
    refuse("the predictions are {}, but the targets are {}", to_string(predictions.shape()),
           to_string(targets.shape()));
  }
  const Value error = predictions - targets;
  return mean(error * error, per_row(error.shape()));
}

Value label_rank(Value logits, Value labels) {
  const LabelsAndClasses sides(logits, labels);
  const Value own = row_sum(equal(sides.labels, sides.classes) * logits);
  const Value ahead = greater(logits, own);
  const Value tied = equal(logits, own);
  return row_sum(ahead + tied * greater(sides.labels, sides.classes));
}

}  // namespace traind
