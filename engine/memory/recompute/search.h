#pragma once

#include "engine/memory/recompute/timeline.h"

namespace traind::recompute {

// The most recomputation that a plan may add, as a multiple of the cost of one step.
constexpr double kMostExtraCost = 1.5;

struct Choice {
  Policies policies;
  int64_t peak_bytes = 0;
  double extra_cost = 0;
};

Choice keep_everything(Timeline& timeline);

// Drops more tensors than `start` does, until the peak is within `cap` or no drop helps. Then undoes the drops that the
// peak does not need.
Choice shrink(Timeline& timeline, Choice start, int64_t cap);

// Returns choices with decreasing peaks, from keeping everything to the smallest that the search finds. The last may
// only be easier to place than the one before.
std::vector<Choice> descend(Timeline& timeline);

}  // namespace traind::recompute
