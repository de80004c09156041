// The losses over classes. Their scores are N,C,..., and their labels N,... Other losses are exported as arithmetic.

#include "base/error.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/loss.h"
#include "engine/ops/reduction.h"
#include "engine/ops/stop_gradient.h"
#include "engine/ops/view.h"
#include "worker/onnx/operators/operators.h"

namespace traind::onnx {
namespace {

constexpr int kClassAxis = 1;
// As good as -inf to a softmax, and 0 times it is still 0.
constexpr double kLowestLogit = -1e30;

// A loss's scores as rows, in whichever order of its other axes moves nothing.
class Rows {
 public:
  explicit Rows(const Call& call)
      : call_(call), scores_(call.input(0)), order_(with_axis_last(scores_.order(), scores_.axis(kClassAxis))) {}

  int64_t classes() const { return scores_.shape()[kClassAxis]; }
  Shape label_shape() const { return with_axes(scores_.shape(), kClassAxis, {}); }

  // [rows, classes], for a tensor of the scores' shape, and [rows, 1] for one of the labels'.
  Value of_classes(const Tensor& x) const {
    const Value data = call_.emit().value(x, order_);
    return reshape(data, {x.shape().count() / x.shape()[kClassAxis], x.shape()[kClassAxis]});
  }
  Value of_labels(const Tensor& x) const { return of_classes(x.reshaped(with_extent(scores_.shape(), kClassAxis, 1))); }

  // [classes], or unset. As in PyTorch, they have no gradient.
  Value class_weights() const {
    if (!call_.has(2)) return {};
    if (call_.input(2).shape() != Shape{classes()}) refuse("it needs a weight for each of {} classes", classes());
    return stop_gradient(call_.emit().value(call_.input(2)));
  }

  // The mean divides by the sum of `weights`, or else by the number of rows. If nothing counts, it is 0.
  Tensor reduced(Value losses, Value weights) const {
    const std::string reduction = call_.text("reduction", "mean");
    if (reduction == "none") {
      return Tensor::computed(losses, with_extent(scores_.shape(), kClassAxis, 1), order_).reshaped(label_shape());
    }
    if (reduction == "sum") return Tensor::stored_as(sum(losses, {}), {});
    if (reduction != "mean") refuse("the reduction {:?} is not supported", reduction);
    return Tensor::stored_as(weights ? sum(losses, {}) * reciprocal_or_zero(sum(weights, {})) : mean(losses, {}), {});
  }

 private:
  const Call& call_;
  const Tensor& scores_;
  Dims order_;
};

// Each of these is [rows, 1].
struct Labels {
  Value classes;  // 0 where the label is ignored.
  Value is_counted;
  Value weights;
};

Labels labels_of(const Call& call, const Rows& rows) {
  Emitter& emit = call.emit();
  const Tensor& given = call.input(1);
  if (given.element() != Element::kInteger || given.shape() != rows.label_shape()) {
    refuse("its labels must be integers of the shape {}{}", to_string(rows.label_shape()),
           given.is_constant() ? "; len(x) fixes the batch in an export, and x.shape[0] does not" : "");
  }
  const int64_t ignored = call.integer("ignore_index", INT64_MIN);
  const bool ignores = ignored >= INT32_MIN && ignored <= INT32_MAX;
  const Tensor is_ignored =
      ignores ? emit.equal(given, whole_number(ignored)) : Tensor::scalar(0).as(Element::kBoolean);
  const Tensor classes = ignores ? emit.select(is_ignored, whole_number(0), given) : given;
  check_indices(emit, classes, rows.classes(), false, call.operation().outputs[0] + "'s classes");

  Labels labels{rows.of_labels(classes), 1.0 - rows.of_labels(emit.expand(is_ignored, given.shape()))};
  labels.weights = labels.is_counted;
  if (const Value weights = rows.class_weights()) {
    const Tensor own = emit.gather(Tensor::stored_as(weights, {0}), 0, classes);
    labels.weights = labels.is_counted * rows.of_labels(own);
  }
  return labels;
}

// Whether an input comes straight from a layer, so that no mask has put -inf in it.
bool comes_from_layer(Call call, size_t input) {
  for (const Operation* maker = nullptr; (maker = call.importer().producer(call.name_of(input))) != nullptr;
       input = 0) {
    call = Call(call.importer(), *maker);
    const std::string& type = maker->type;
    if (type == "MatMul" || type == "Gemm" || type == "Conv") return true;
    const bool adds_bias = type == "Add" && call.importer().module().weights.contains(call.name_of(1));
    if (!adds_bias && type != "Reshape" && type != "Transpose" && type != "Slice") break;
  }
  return false;
}

Value logits_of(const Call& call, const Rows& rows) {
  const Value logits = rows.of_classes(call.input(0));
  if (comes_from_layer(call, 0)) return logits;
  const Value lowest = constant_like(logits, kLowestLogit);
  return select(greater(lowest, logits), lowest, logits);
}

// The dynamo exporter writes this operator for probabilities as targets too, though ONNX has only labels.
Tensor soft_cross_entropy(const Call& call, const Rows& rows, double smoothing) {
  Value targets = rows.of_classes(call.input(1)) * (1 - smoothing) + smoothing / static_cast<double>(rows.classes());
  if (const Value weights = rows.class_weights()) targets = targets * weights;
  const Value terms = log_softmax(logits_of(call, rows)) * targets;
  return rows.reduced(-sum(terms, per_row(terms.shape())), {});
}

Tensor hard_cross_entropy(const Call& call, const Rows& rows, double smoothing) {
  const Labels labels = labels_of(call, rows);
  const Value logits = logits_of(call, rows);
  const Value classes = reshape(labels.classes, {logits.shape()[0]});
  const Value losses = cross_entropy(logits, classes, smoothing, rows.class_weights());
  return rows.reduced(losses * labels.is_counted, labels.weights);
}

Tensors softmax_cross_entropy(const Call& call) {
  const Rows rows(call);
  const bool is_soft = call.input(1).element() == Element::kFloat && call.input(1).shape() == call.input(0).shape();
  const Tensor loss =
      (is_soft ? soft_cross_entropy : hard_cross_entropy)(call, rows, call.number("label_smoothing", 0));
  if (!call.gives(1)) return {loss};
  return {loss, log_probabilities(call.emit(), call.input(0), kClassAxis)};
}

Tensors negative_log_likelihood(const Call& call) {
  const Rows rows(call);
  const Labels labels = labels_of(call, rows);
  const Value scores = rows.of_classes(call.input(0));
  const Value is_label = equal(labels.classes, iota(scores.graph(), rows.classes(), DType::kI32)) * labels.is_counted;
  const Value own = sum(select(is_label, scores, constant_like(scores, 0)), per_row(scores.shape()));
  return {rows.reduced(-own * labels.weights, labels.weights)};
}

}  // namespace

std::vector<Operator> loss_operators() {
  return {{"SoftmaxCrossEntropyLoss", softmax_cross_entropy}, {"NegativeLogLikelihoodLoss", negative_log_likelihood}};
}

}  // namespace traind::onnx
