#pragma once

// Losses as tasks offer them. engine/ops/loss.h has their arithmetic.

#include <string>
#include <string_view>
#include <vector>

#include "engine/runtime/state.h"

namespace traind {

// A job's `loss`.
struct LossOptions {
  // Empty is the task's default.
  std::string name;
  double label_smoothing = 0;
};

// The loss of any set of samples is the sum of their `sum` over the sum of their `weight`. So micro-batches, ranks and
// a padded batch add up to exactly the loss of the whole.
struct Loss {
  // Both are [samples, 1]. Without a weight, each sample weighs 1.
  Value sum;
  Value weight;
};

struct LossDef {
  std::string_view name;
  // The keys of `loss` that it reads.
  std::vector<std::string_view> keys;
  // `state` takes any constants that it needs.
  Loss (*build)(Value outputs, Value targets, const LossOptions& options, StateTable& state);
};

// [samples, ..., 1] to [samples, 1].
Value mean_per_sample(Value rows);

// For a class at each sample or at each pixel.
LossDef cross_entropy_loss();

}  // namespace traind
