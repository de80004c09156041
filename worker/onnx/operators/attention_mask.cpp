#include "worker/onnx/operators/attention_mask.h"

#include <cmath>

#include "base/error.h"
#include "engine/ops/attention.h"
#include "worker/onnx/operators/operators.h"

namespace traind::onnx {

bool is_mask_fill(const Tensor& tensor, double factor) {
  constexpr double kHighestFill = -1e4;  // The one that models for fp16 use.
  return tensor.uniform() && *tensor.uniform() * factor <= kHighestFill;
}

Tensor AttentionMask::fitted(const Tensor& part) const {
  if (!broadcasts_to(part.shape(), scores_)) {
    refuse("the mask {} does not broadcast to the scores, {}", to_string(part.shape()), to_string(scores_));
  }
  return part.compacted().with_rank(4);
}

bool AttentionMask::absorbs(const Tensor& constant, bool (*hides)(double), double shown) {
  if (constant.uniform() == shown) return true;
  const int64_t keys = scores_[3];
  if (!constant.is_constant() || constant.shape() != Shape{1, 1, scores_[2], keys}) return false;
  for (int64_t index = 0, count = constant.shape().count(); index < count; ++index) {
    if (index % keys > index / keys ? !hides(constant.at(index)) : constant.at(index) != shown) return false;
  }
  is_causal_ = true;
  return true;
}

void AttentionMask::add(const Tensor& bias, double factor) {
  const Tensor term = emit_->multiply(fitted(bias), Tensor::scalar(factor));
  if (!absorbs(term, [](double number) { return number <= kMaskedBias; }, 0)) biases_.push_back(term);
}

void AttentionMask::keep(const Tensor& condition, bool wanted) {
  const Tensor term = fitted(condition);
  const bool is_absorbed = wanted ? absorbs(
                                        term, [](double flag) { return flag == 0; }, 1)
                                  : absorbs(term, [](double flag) { return flag == 1; }, 0);
  if (!is_absorbed) conditions_.emplace_back(term, wanted);
}

void AttentionMask::add(const Call& call, size_t input, double factor) {
  const Tensor& bias = call.input(input);
  if (bias.is_constant() || --looks_left_ < 0 || !broadcasts_to(bias.shape(), scores_)) return add(bias, factor);
  if (const std::optional<Call> expansion = call.source(input, "Expand")) return add(*expansion, 0, factor);
  if (const std::optional<Call> sum = call.source(input, "Add")) {
    for (const size_t term : {0, 1}) add(*sum, term, factor);
    return;
  }
  const std::optional<Call> choice = call.source(input, "Where");
  for (const size_t side : {1, 2}) {
    const std::optional<double> fill = choice ? choice->input(3 - side).uniform() : std::nullopt;
    if (!fill || *fill * factor > kMaskedBias) continue;
    keep(*choice, 0, side == 1);
    return add(*choice, side, factor);
  }
  add(bias, factor);
}

void AttentionMask::keep(const Call& call, size_t input, bool wanted) {
  const Tensor& condition = call.input(input);
  if (condition.is_constant() || --looks_left_ < 0 || !broadcasts_to(condition.shape(), scores_)) {
    return keep(condition, wanted);
  }
  if (const std::optional<Call> expansion = call.source(input, "Expand")) return keep(*expansion, 0, wanted);
  if (const std::optional<Call> negation = call.source(input, "Not")) return keep(*negation, 0, !wanted);
  const std::optional<Call> both = call.source(input, wanted ? "And" : "Or");
  if (!both) return keep(condition, wanted);
  for (const size_t term : {0, 1}) keep(*both, term, wanted);
}

std::optional<Tensor> AttentionMask::bias() const {
  if (biases_.empty() && conditions_.empty()) return std::nullopt;
  Tensor total = Tensor::scalar(0);
  for (const Tensor& term : biases_) total = emit_->add(term, total);
  const Tensor hidden = Tensor::scalar(-INFINITY);
  for (const auto& [condition, wanted] : conditions_) {
    total = wanted ? emit_->select(condition, total, hidden) : emit_->select(condition, hidden, total);
  }
  return total;
}

}  // namespace traind::onnx
