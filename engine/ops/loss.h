#pragma once

// Logits are [..., classes], and labels are integers of shape [...]. Results are [..., 1]: one for each row.

#include "engine/graph/graph.h"

namespace traind {

// Over the last axis, so it has the shape of `logits`.
Value log_softmax(Value logits);

// `smoothing` is the share of the probability that is spread evenly over all classes.
Value cross_entropy(Value logits, Value labels, double smoothing = 0);

Value mean_squared_error(Value predictions, Value targets);

// How many classes are ahead of the label: 0 is a top-1 hit. A tie goes to the lower class, as with argmax.
Value label_rank(Value logits, Value labels);

}  // namespace traind
