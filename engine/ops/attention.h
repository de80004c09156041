#pragma once

#include "engine/graph/graph.h"

namespace traind {

// Attributes: the scale of the scores, a double. Tensors are [batch, tokens, heads, head size], and inputs may have any
// strides. `log_sums` is fp32 [batch, heads, query tokens]: the logarithm of each query's sum of exp(scaled score).
// The gradient derives the probabilities again from it, so no kernel stores the whole score matrix. Where q, k and v
// are slices of one projection, it writes straight into the slices of that projection's gradient.
extern const OpDef kAttention;          // q, k, v -> y, log_sums
extern const OpDef kAttentionGradient;  // q, k, v, y, log_sums, dy -> dq, dk, dv

// softmax(q k^T / sqrt(head size)) v, for each sample and head.
Value attention(Value queries, Value keys, Value values);

}  // namespace traind
