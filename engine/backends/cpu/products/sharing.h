#pragma once

// How products cut their work for the threads. Every cut depends only on the shape and the number of threads.

#include <algorithm>

#include "engine/backends/cpu/threads.h"
#include "engine/runtime/backend.h"
#include "engine/tensor/arithmetic.h"

namespace traind::cpu {

// The threads as a grid. Shares cut the pixels, and each needs its own copy of the weights; groups cut the weights, and
// each reads all of its share's pixels.
struct Sharing {
  int64_t shares;
  int64_t groups;

  // The most shares up to `wanted_shares`, or more where the weights cannot be cut into enough groups.
  static Sharing of(int64_t multiplications, int64_t wanted_shares, int64_t most_groups);

  int64_t threads() const { return shares * groups; }
};

// An axis in near-equal blocks, which start at multiples of `unit`.
struct Blocks {
  int64_t extent;
  int64_t unit;
  int64_t count;

  static Blocks up_to(int64_t limit, int64_t extent, int64_t unit) {
    return {extent, unit, ceil_div(ceil_div(extent, unit), std::max<int64_t>(limit / unit, 1))};
  }

  int64_t units() const { return ceil_div(extent, unit); }
  int64_t largest() const { return std::min(ceil_div(units(), count) * unit, extent); }

  // More blocks, if that gives each group the same number.
  Blocks for_groups(int64_t groups) const { return {extent, unit, std::min(round_up(count, groups), units())}; }

  Range operator[](int64_t index) const {
    const auto [begin, end] = part_of(units(), count, index);
    return {begin * unit, std::min(end * unit, extent)};
  }
};

inline int64_t length(Range range) { return range.end - range.begin; }

// Cuts a matrix's blocks further, until each group gets about the same number.
void cut_for_groups(Blocks& rows, Blocks& columns, int64_t groups);

// A workspace: scratch memory for each thread and, for a sum that shares add to, a result for each share but the first.
struct Workspace {
  Sharing sharing;
  int64_t scratch_floats;  // Whole cache lines.
  int64_t result_floats = 0;

  int64_t bytes() const;

  // Calls body(share, group, scratch) for each place in the grid.
  template <typename Body>
  void for_each_place(const Addresses& addresses, const Body& body) const {
    for_each_task(sharing.threads(), [&](int64_t task, int /*thread*/) {
      auto* scratch = reinterpret_cast<float*>(addresses.workspace) + task * scratch_floats;
      body(task / sharing.groups, task % sharing.groups, scratch);
    });
  }

  float* result(const Addresses& addresses, int64_t share) const;

  // Adds the other shares' results to the first's, which is the launch's output.
  void sum_results(const Addresses& addresses) const;
};

}  // namespace traind::cpu
