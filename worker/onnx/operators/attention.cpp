// ONNX's Attention and RotaryEmbedding, and the attention that exporters spell out in other operators.

#include "engine/ops/attention.h"

#include <cmath>

#include "base/error.h"
#include "engine/nn/dropout.h"
#include "engine/ops/elementwise.h"
#include "worker/onnx/operators/attention_mask.h"
#include "worker/onnx/operators/operators.h"

namespace traind::onnx {
namespace {

const Dims kTokensFirst{0, 2, 1, 3};
const Dims kLastTwoSwapped{0, 1, 3, 2};

// The tensors are [batch, heads, tokens, head size].
struct Attention {
  Tensor queries;
  Tensor keys;
  Tensor values;
  double scale;
  AttentionMask mask;
  std::optional<Call> dropout;  // Of the probabilities.
  double soft_cap = 0;
  Dims order = kTokensFirst;  // The one in which the kernel takes the axes.
};

Shape scores_of(const Tensor& queries, const Tensor& keys) { return with_extent(queries.shape(), 3, keys.shape()[2]); }

// What the kernel cannot do. This keeps the probabilities of all pairs of tokens.
Tensor attend_in_steps(Emitter& emit, const Attention& a) {
  Tensor scores = emit.multiply(product(emit, a.queries, a.keys.transposed(kLastTwoSwapped)), Tensor::scalar(a.scale));
  if (a.soft_cap > 0) {
    const auto capped = [&](const Values& x) { return hyperbolic_tangent(x[0] / a.soft_cap) * a.soft_cap; };
    scores = emit.map({.emit = capped}, {scores});
  }
  std::optional<Tensor> bias = a.mask.bias();
  if (a.mask.is_causal()) {
    const Tensor is_later = emit.greater(positions(scores.shape()[3], 3, 4), positions(scores.shape()[2], 2, 4));
    bias = emit.select(is_later, Tensor::scalar(-INFINITY), bias.value_or(Tensor::scalar(0)));
  }
  Tensor weights;
  if (bias) {
    const Tensor lowest = Tensor::scalar(kMaskedBias);
    const Tensor is_seen = emit.greater(*bias, lowest);
    weights = emit.multiply(is_seen, probabilities(emit, emit.select(is_seen, emit.add(scores, *bias), lowest), 3));
  } else {
    weights = probabilities(emit, scores, 3);
  }
  return product(emit, a.dropout ? dropped_out(*a.dropout, weights) : weights, a.values);
}

Tensor attend(Emitter& emit, const Attention& a) {
  if (a.soft_cap > 0 || a.values.shape() != a.keys.shape()) return attend_in_steps(emit, a);
  AttentionOptions options{.causal = a.mask.is_causal(), .scale = a.scale};
  if (const std::optional<Tensor> bias = a.mask.bias())
    options.bias = emit.value(*bias, {a.order[0], a.order[2], 2, 3});
  if (a.dropout) {
    const Scope scope = Scope(emit.network()) / a.dropout->operation().outputs[0];
    options.dropout = dropout_rate(*a.dropout);
    options.sample_keys = uniform_draws(scope, {a.queries.shape()[static_cast<int>(a.order[0])]});
  }
  const Value queries = emit.value(a.queries, a.order);
  const Value keys = emit.value(a.keys, a.order);
  return Tensor::stored_as(attention(queries, keys, emit.value(a.values, a.order), options), a.order);
}

// The dynamo exporter transposes the keys between two reshapes, which would copy them.
Tensor transposed_keys(const Scaled& keys) {
  const std::optional<Call> unfolding = keys.source("Reshape");
  const std::optional<Call> swap = unfolding ? unfolding->source(0, "Transpose") : std::nullopt;
  const std::optional<Call> folding = swap ? swap->source(0, "Reshape") : std::nullopt;
  if (!folding || folding->input(0).rank() != 4 || swap->list("perm", 1) != Integers{0, 2, 1}) return keys.tensor();
  const Tensor direct = folding->input(0).transposed(kLastTwoSwapped);
  const Shape& shape = direct.shape();
  const bool is_same =
      shape == keys.tensor().shape() && swap->input(0).shape() == Shape{shape[0] * shape[1], shape[3], shape[2]};
  return is_same ? direct : keys.tensor();
}

// The product of the queries and the keys, and the factor that it has on its way to the softmax.
struct Scores {
  Call product;
  double factor;
};

// Goes back from an input to that product, through at most `steps` biases and masks, which it adds to `mask`.
std::optional<Scores> find_scores(const Call& call, size_t input, double factor, int steps, AttentionMask& mask) {
  const Scaled scores = unscaled(call, input);
  factor *= scores.factor;
  if (const std::optional<Call> product = scores.source("MatMul")) return Scores{*product, factor};
  const std::optional<Call> sum = scores.source("Add");
  const std::optional<Call> step = sum ? sum : scores.source("Where");
  if (!step || steps == 0) return std::nullopt;
  for (const size_t side : {0, 1}) {
    const size_t own = sum ? side : side + 1;
    const size_t other = sum ? 1 - side : 2 - side;
    if (step->input(own).shape() != scores.tensor().shape()) continue;
    if (!sum && !is_mask_fill(step->input(other), factor)) continue;
    std::optional<Scores> found = find_scores(*step, own, factor, steps - 1, mask);
    if (!found) continue;
    sum ? mask.add(*step, other, factor) : mask.keep(*step, 0, own == 1);
    return found;
  }
  return std::nullopt;
}

// The softmax that an input comes from. The exporters may put zeros in the rows that a mask has made NaN.
std::optional<Call> softmax_before(const Call& call, size_t input) {
  const std::optional<Call> choice = call.source(input, "Where");
  if (!choice) return call.source(input, "Softmax");
  const std::optional<Call> test = choice->source(0, "IsNaN");
  const bool is_guard = test && test->input(0).is_same(choice->input(2)) && choice->input(1).uniform() == 0.0 &&
                        call.input(input).shape() == choice->input(2).shape();
  return is_guard ? choice->source(2, "Softmax") : std::nullopt;
}

// Gives [batch, tokens, heads * head size] its heads. A tensor of four axes has them already.
Tensor with_heads(const Call& call, size_t input, std::string_view attribute) {
  const Tensor& x = call.input(input);
  if (x.rank() == 4) return x;
  const int64_t heads = call.integer(attribute, 0);
  if (x.rank() != 3 || heads < 1 || x.shape()[2] % heads != 0) {
    refuse("input {} must have four axes, or three and a last one that {} divides", input, attribute);
  }
  return x.reshaped({x.shape()[0], x.shape()[1], heads, x.shape()[2] / heads}).transposed(kTokensFirst);
}

// Undoes with_heads() for a result, if the call's first input had three axes.
Tensor as_given(const Call& call, const Tensor& y) {
  const Shape& shape = y.shape();
  return call.input(0).rank() == 4 ? y : y.transposed(kTokensFirst).reshaped({shape[0], shape[2], shape[1] * shape[3]});
}

void add_given_mask(const Call& call, const Shape& scores, AttentionMask& mask) {
  constexpr size_t kMask = 3;
  if (!call.has(kMask)) return;
  const Tensor& given = call.input(kMask);
  const bool is_boolean = given.element() == Element::kBoolean;
  const int64_t missing = given.rank() == 0 || given.shape().back() == 1 ? 0 : scores[3] - given.shape().back();
  if (missing <= 0) return is_boolean ? mask.keep(call, kMask) : mask.add(call, kMask);
  const Tensor whole = call.emit().pad(given, given.rank() - 1, 0, missing, Tensor::scalar(is_boolean ? 0 : -INFINITY));
  is_boolean ? mask.keep(whole) : mask.add(whole.as(Element::kFloat));
}

// Hides what lies outside each query's window. The queries follow the keys of a cache.
void add_windows(const Call& call, const Shape& scores, AttentionMask& mask) {
  constexpr size_t kPastKeys = 4;
  constexpr size_t kLengths = 6;
  Emitter& emit = call.emit();
  const Tensor keys = positions(scores[3], 3, 4);
  Tensor first = whole_number(call.has(kPastKeys) ? call.input(kPastKeys).shape()[2] : 0);
  if (call.has(kLengths)) {
    const Tensor lengths = call.input(kLengths).reshaped({scores[0], 1, 1, 1});
    mask.keep(emit.greater(lengths, keys));
    first = emit.add(lengths, whole_number(-scores[2]));
  }
  const auto queries_moved_by = [&](int64_t steps) {
    return emit.add(emit.add(first, whole_number(steps)), positions(scores[2], 2, 4));
  };
  const int64_t before = call.integer("left_window_size", -1);
  const int64_t after = call.integer("is_causal", 0) == 1 ? 0 : call.integer("right_window_size", -1);
  if (before >= 0) mask.keep(emit.greater(queries_moved_by(-before), keys), false);
  if (after == 0 && first.uniform() == 0.0) {
    mask.make_causal();
  } else if (after >= 0) {
    mask.keep(emit.greater(keys, queries_moved_by(after)), false);
  }
}

Tensors attention_operator(const Call& call) {
  Emitter& emit = call.emit();
  const auto cached = [&](size_t input) {
    const Tensor own = with_heads(call, input, "kv_num_heads");
    return call.has(input + 3) ? emit.concat({call.input(input + 3), own}, call.input(input + 3).axis(2)) : own;
  };
  const Tensor queries = with_heads(call, 0, "q_num_heads");
  const Tensor keys = cached(1);
  const Tensor values = cached(2);
  const Shape& q = queries.shape();
  const Shape& k = keys.shape();
  if (q.count() == 0 || k.count() == 0 || k[0] != q[0] || q[1] % k[1] != 0 || k[3] != q[3] ||
      with_extent(values.shape(), 3, k[3]) != k) {
    refuse("the queries, the keys and the values do not fit each other");
  }
  const auto for_each_head = [&](const Tensor& x) { return k[1] == q[1] ? x : repeated(emit, x, 1, 1, q[1] / k[1]); };
  const Shape scores = scores_of(queries, keys);
  Attention a{.queries = queries,
              .keys = for_each_head(keys),
              .values = for_each_head(values),
              .scale = call.number("scale", 1 / std::sqrt(static_cast<double>(q[3]))),
              .mask = {emit, scores},
              .soft_cap = call.number("softcap", 0)};
  add_given_mask(call, scores, a.mask);
  add_windows(call, scores, a.mask);
  return {as_given(call, attend(emit, a)), keys, values};
}

Tensors rotary_embedding(const Call& call) {
  Emitter& emit = call.emit();
  const Tensor x = with_heads(call, 0, "num_heads");
  const int64_t size = x.shape()[3];
  const int64_t given = call.integer("rotary_embedding_dim", 0);
  const int64_t turned = given == 0 ? size : given;
  const int64_t half = turned / 2;
  // The table, as [batch, 1, tokens, half, 1].
  const auto angles = [&](size_t input) {
    const Tensor table =
        call.has(3) ? gathered(call, input, call.input(input).axis(0), call.input(3)) : call.input(input);
    if (table.rank() != 3 || table.shape()[2] * 2 != turned) refuse("it needs {} angles for each token", half);
    return table.reshaped({table.shape()[0], 1, table.shape()[1], half, 1});
  };
  const Tensor cosines = angles(1);
  const Tensor sines = angles(2);

  // Each pair of features lies along the last axis.
  const Dims halves_last{0, 1, 2, 4, 3};
  const bool is_interleaved = call.integer("interleaved", 0) == 1;
  const Tensor part = emit.slice(x, 3, 0, turned);
  const Tensor pairs = is_interleaved ? part.reshaped(with_axes(part.shape(), 3, {half, 2}))
                                      : part.reshaped(with_axes(part.shape(), 3, {2, half})).transposed(halves_last);
  const Tensors operands{emit.slice(pairs, 4, 0, 1), emit.slice(pairs, 4, 1, 1), cosines, sines};
  const Tensor real = emit.map({.emit = [](const Values& v) { return v[0] * v[2] - v[1] * v[3]; }}, operands);
  const Tensor imaginary = emit.map({.emit = [](const Values& v) { return v[0] * v[3] + v[1] * v[2]; }}, operands);
  const Tensor joined = emit.concat({real, imaginary}, 4);
  const Tensor rotated = (is_interleaved ? joined : joined.transposed(halves_last)).reshaped(part.shape());
  return {as_given(call, emit.concat({rotated, emit.slice(x, 3, turned, size - turned)}, 3))};
}

}  // namespace

// softmax(q k^T * scale + biases, masked) v, over [samples, heads, tokens, head size] or the same without heads.
std::optional<Tensor> recognise_attention(const Call& last) {
  constexpr int kMostSteps = 4;
  const std::optional<Call> dropout = last.source(0, "Dropout");
  const std::optional<Call> softmax = softmax_before(dropout.value_or(last), 0);
  if (!softmax) return {};
  const Tensor& logits = softmax->input(0);
  const int rank = logits.rank();
  if (rank < 3 || rank > 4 || logits.axis(softmax->integer("axis", -1)) != rank - 1) return {};

  Emitter& emit = last.emit();
  const Shape shape = logits.with_rank(4).shape();
  AttentionMask mask(emit, shape);
  const std::optional<Scores> scores = find_scores(*softmax, 0, 1, kMostSteps, mask);
  if (!scores) return {};
  const Scaled queries = unscaled(scores->product, 0);
  const Scaled keys = unscaled(scores->product, 1);
  if (queries.tensor().rank() != rank || keys.tensor().rank() != rank || last.input(1).rank() != rank) return {};

  // One head of keys and values may serve all the queries' heads.
  const auto for_each_head = [&](const Tensor& x) { return emit.expand(x.with_rank(4), {shape[0], shape[1], 1, 1}); };
  const Tensor values = last.input(1).with_rank(4);
  if (!broadcasts_to(values.shape(), {shape[0], shape[1], shape[3], values.shape()[3]}) ||
      values.shape()[2] != shape[3]) {
    return {};
  }
  const Attention a{.queries = for_each_head(queries.tensor()),
                    .keys = for_each_head(transposed_keys(keys)).transposed(kLastTwoSwapped),
                    .values = for_each_head(values),
                    .scale = scores->factor * queries.factor * keys.factor,
                    .mask = mask,
                    .dropout = dropout,
                    .order = rank == 4 ? kTokensFirst : Dims{1, 2, 0, 3}};
  return attend(emit, a).reshaped(with_extent(logits.shape(), rank - 1, values.shape()[3]));
}

std::vector<Operator> attention_operators() {
  return {{"Attention", attention_operator}, {"RotaryEmbedding", rotary_embedding}};
}

}  // namespace traind::onnx
