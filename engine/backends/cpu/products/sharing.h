#pragma once

// How matrix products partition their work among threads. A partition depends only on the shape and the thread count.

#include <algorithm>

#include "engine/backends/cpu/threads.h"
#include "engine/runtime/backend.h"
#include "engine/tensor/arithmetic.h"

namespace traind::cpu {

inline int64_t tasks_for_product(int64_t multiplications) { return tasks_for(multiplications, 1 << 15, 1 << 19); }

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

  Range operator[](int64_t index) const {
    const auto [begin, end] = part_of(units(), count, index);
    return {begin * unit, std::min(end * unit, extent)};
  }
};

inline int64_t length(Range range) { return range.end - range.begin; }

// Splits a matrix's blocks further, until all threads get about as many tasks. Each block makes `shares` tasks.
void cut_for_threads(Blocks& rows, Blocks& columns, int64_t shares);

// A workspace: scratch memory for each thread and, for a sum over pixels that is cut into shares, a result for each
// share but the first.
struct Workspace {
  int64_t threads;         // 1, or thread_count().
  int64_t scratch_floats;  // Whole cache lines.
  int64_t shares = 1;
  int64_t result_floats = 0;

  int64_t bytes() const;

  // Calls body(task, thread, its scratch memory).
  template <typename Body>
  void for_each_task(const Addresses& addresses, int64_t count, const Body& body) const {
    auto* scratch = reinterpret_cast<float*>(addresses.workspace);
    cpu::for_each_task(
        count, [&](int64_t task, int thread) { body(task, thread, scratch + thread * scratch_floats); }, threads > 1);
  }

  float* result(const Addresses& addresses, int64_t share) const;

  // Adds the other shares' results to the first's, which is the launch's output.
  void sum_results(const Addresses& addresses) const;
};

}  // namespace traind::cpu
