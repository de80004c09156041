#pragma once

// max_seconds: timing a job's work, and choosing the steps that fit.

#include <functional>

#include "worker/train/stage.h"

namespace traind {

// In seconds.
struct Costs {
  double step = 0;
  double validation = 0;
  double checkpoint = 0;
};

// Trains and validates for about a tenth of `max_seconds` or of `most_steps`, which leaves the state of no further use.
// `save` writes a checkpoint and deletes it. `is_wanted` is called after each batch, and the result is empty if any
// rank's said no. Every rank must call this, and all get the same costs.
std::optional<Costs> measure_costs(Stage& stage, double max_seconds, int64_t most_steps, const ProcessGroup& group,
                                   const std::function<void()>& save, const std::function<bool()>& is_wanted);

// The recipe's spec with the `steps` that fit into `seconds` after `first_step`, and the defaults that follow from
// them.
v1::JobSpec fit_to_time(const Recipe& recipe, const Costs& costs, double seconds, int64_t first_step,
                        Warnings& warnings);

}  // namespace traind
