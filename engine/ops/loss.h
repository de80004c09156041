#pragma once

// Logits are [..., classes], and labels are integers of shape [...]. Results are [..., 1]: one for each row.

#include "engine/graph/graph.h"

namespace traind {

// Over the last axis, so it has the shape of `logits`.
Value log_softmax(Value logits);

// `targets` are labels, or probabilities of the shape of `logits`, which have no gradient. `smoothing` is the share of
// the probability that is spread evenly over all classes.
Value cross_entropy(Value logits, Value targets, double smoothing = 0);

// [samples, voxels..., classes] to [samples, 1]: the mean of the cross-entropy and the soft Dice loss, which leaves out
// class 0, the background.
Value dice_and_cross_entropy(Value logits, Value labels, double smoothing = 0);

Value mean_squared_error(Value predictions, Value targets);

// The likeliest class. A tie goes to the lower one.
Value argmax(Value logits);

// How many classes are ahead of the label. A tie goes to the higher class, as in scikit-learn's top-k accuracy.
Value label_rank(Value logits, Value labels);

// [samples, voxels..., classes] to [samples, classes]: the voxels that have each label.
Value label_counts(Value logits, Value labels);

// [samples, voxels..., classes] to [samples, classes]: the Dice score of the argmax. A class that neither side has
// scores 1.
Value dice_scores(Value logits, Value labels);

}  // namespace traind
