#pragma once

#include "engine/memory/recompute/timeline.h"

namespace traind::recompute {

// No plan repeats more than this, in steps' worth of work.
constexpr double kMostExtraCost = 1.5;

struct Choice {
  Fates fates;
  int64_t peak_bytes = 0;
  double extra_cost = 0;
};

Choice keep_everything(Timeline& timeline);

// Drops more tensors than `start` does, until the peak is within `cap` or no drop helps. Then takes back the drops that
// the peak does not need.
Choice shrink(Timeline& timeline, Choice start, int64_t cap);

// Ever smaller peaks, from keeping everything to the smallest that the search finds.
std::vector<Choice> descend(Timeline& timeline);

}  // namespace traind::recompute
