#pragma once

#include "engine/graph/graph.h"

namespace traind {

// A bias of this or less masks its key. So large a number would round the score away in fp32.
constexpr float kMaskedBias = -1e8F;

struct AttentionAttributes {
  double scale;         // Of the scores. It is positive.
  bool causal = false;  // Whether query i sees only keys 0 to i.
  double dropout = 0;   // The share of the probabilities that is dropped.
};

// Tensors are [batch, tokens, heads, head size], and inputs may have any strides. `log_sums` is fp32 [batch, heads,
// query tokens]: the logarithm of each query's sum of exp(scaled score + bias), or 0 if all its keys are masked. The
// gradient derives the probabilities again from it, so no kernel stores the whole score matrix. Where q, k and v are
// slices of one projection, it writes straight into the slices of that projection's gradient.
// The last two inputs are fp32 and optional. The bias has four axes, and broadcasts to [batch, heads, query tokens, key
// tokens]. Dropout has a bias too, and `seeds` of log_sums' shape: a query drops key j if random_uniform(its seed, j)
// is below the rate in fp32.
extern const OpDef kAttention;          // q, k, v, bias, seeds -> y, log_sums
extern const OpDef kAttentionGradient;  // q, k, v, y, log_sums, dy, bias, seeds -> dq, dk, dv

// From kAttentionGradient's inputs, the fp32 gradient of the scores: [the bias's batch, heads, queries, keys].
extern const OpDef kAttentionBiasGradient;

// Where the bias is among the inputs of one of those ops, if it has one. The seeds follow it.
inline std::optional<int> attention_bias_input(const OpDef& op, size_t inputs) {
  const size_t place = &op == &kAttention ? 3 : 6;
  return inputs > place ? std::optional<int>(place) : std::nullopt;
}

struct AttentionOptions {
  Value bias;  // Broadcasts to [batch, heads, query tokens, key tokens].
  bool causal = false;
  std::optional<double> scale;  // By default 1 / sqrt(head size).
  double dropout = 0;
  Value sample_keys;  // For dropout: a random key for each sample.
};

// softmax(scale q k^T + bias) v, for each sample and head. A query whose keys are all masked gives zeros.
Value attention(Value queries, Value keys, Value values, const AttentionOptions& options = {});

}  // namespace traind
