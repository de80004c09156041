#include <cmath>

#include "engine/conformance/case.h"
#include "engine/ops/attention.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/gather.h"
#include "engine/ops/matmul.h"
#include "engine/ops/reduction.h"
#include "engine/ops/view.h"

namespace traind::conformance {
namespace {

// From -bound to bound - 1.
Value signed_integers(Builder& b, const Shape& shape, int64_t bound) {
  return b.integers(shape, 2 * bound) - static_cast<double>(bound);
}

// A result depends on the lowest bits of integers that fp32 would round.
Value residue(Value x, DType dtype) { return cast(x - x / 97 * 97, dtype); }

Value integer_arithmetic(Builder& b) {
  const Value large = signed_integers(b, {5, 37}, 1 << 29);
  const Value small = signed_integers(b, {37}, 3);
  const Value chosen = select(greater(large + small, large), large * small, large / small - 1000000007);
  const Value ramp = iota(b.graph(), 37, DType::kI32);
  return (residue(chosen, b.dtype()) + cast(equal(ramp, small), b.dtype())) * b.input({37});
}

Value integer_reductions(Builder& b) {
  const Value x = signed_integers(b, {3, 300}, 1 << 25);
  return residue(concat({sum(x, {3, 1}), max(x, {3, 1})}, 1), b.dtype()) * b.input({2});
}

// Eighths, which are exact in every type.
Value rounding(Builder& b) {
  const Value x = cast(signed_integers(b, {4, 33}, 100), b.dtype()) / 8;
  const Value mask = reshape(transpose(b.integers({44, 3}, 2, DType::kU8)), {4, 33});
  return select(mask, floor(x), cast(cast(x, DType::kI32), b.dtype())) * cos(b.input({4, 33}, -4, 4));
}

// Most tokens are padding, whose row has whole segments. The table is also the head, and most of its rows are unread.
Value tied_embedding(Builder& b) {
  const Value table = b.input({500, 24});
  const Value drawn = b.integers({4, 75}, 1500);
  const Value ids = select(greater(drawn, constant_like(drawn, 499)), constant_like(drawn, 7), drawn);
  return matmul(reshape(gather(table, ids), {300, 24}), transpose(slice(table, 0, 0, 16)));
}

// Some indices are negative, and some out of range.
Value gather_along_an_axis(Builder& b) {
  const Value x = b.input({3, 6, 5});
  const Value order = gather(b.integers({9}, 1 << 30), signed_integers(b, {2, 4}, 12));
  return gather(x, order - order / 16 * 16 - 8, 1);
}

Value scatter_add(Builder& b) {
  const Value terms = b.input({2, 9, 3});
  return apply(kGatherGradient, {terms, b.integers({1, 9, 3}, 4)}, int64_t{5});
}

Case elements(std::string name, const Shape& shape, const Shape& indices, int axis) {
  return {std::move(name), [=](Builder& b) {
            const Value x = b.input(shape);
            return gather_elements(x, signed_integers(b, indices, shape[axis]), axis);
          }};
}

Case masked(std::string name, const Shape& queries, int64_t keys,
            const std::function<AttentionOptions(Builder&)>& how) {
  return {std::move(name), [=](Builder& b) {
            const Value q = b.input(queries, -2, 2);
            const Value k = b.input({queries[0], keys, queries[2], queries[3]}, -2, 2);
            const Value v = b.input(k.shape());
            return attention(q, k, v, how(b));
          }};
}

Value mask_as_bias(Builder& b, Value sees, double masked_value) {
  return select(sees, constant(b.graph(), 0, b.dtype()), constant(b.graph(), masked_value, b.dtype()));
}

// The first sample has no token, and the others have 40 and 80 at their ends. So their first keys are all masked.
AttentionOptions padding_and_dropout(Builder& b) {
  const Value lengths = reshape(iota(b.graph(), 3), {3, 1, 1, 1}) * 40;
  return {.bias = mask_as_bias(b, greater(iota(b.graph(), 110) + lengths, constant(b.graph(), 109)), -3.4e38),
          .dropout = 0.25,
          .sample_keys = cast(b.integers({3}, 1000), b.dtype())};
}

// The samples share it, and its queries are innermost.
AttentionOptions learnt_bias(Builder& b) {
  return {.bias = permute(b.input({2, 70, 19}, -3, 3), {0, 2, 1}), .scale = 0.2};
}

AttentionOptions all_at_once(Builder& b) {
  const Value learnt = b.input({2, 1, 21, 9}, -3, 3);
  return {.bias = learnt + mask_as_bias(b, b.integers({2, 1, 21, 9}, 3), -INFINITY),
          .causal = true,
          .dropout = 0.5,
          .sample_keys = cast(b.integers({2}, 1000), b.dtype())};
}

}  // namespace

std::vector<Case> token_cases() {
  return {
      {"integer arithmetic", integer_arithmetic},
      {"integer sum and max", integer_reductions},
      {"floor, casts and cos", rounding},

      {"gather, tied embedding", tied_embedding},
      {"gather, along an axis", gather_along_an_axis},
      elements("gather elements", {2, 3, 5}, {2, 70, 4}, 1),
      elements("gather elements, whole rows", {3, 9, 8}, {3, 4, 1}, 1),
      {"scatter-add", scatter_add},

      masked("attention, causal", {1, 150, 1, 32}, 150, [](Builder&) { return AttentionOptions{.causal = true}; }),
      masked("attention, padding and dropout", {3, 20, 2, 32}, 110, padding_and_dropout),
      masked("attention, learnt bias", {2, 19, 2, 16}, 70, learnt_bias),
      masked("attention, every option", {2, 21, 2, 64}, 9, all_at_once),
  };
}

}  // namespace traind::conformance
