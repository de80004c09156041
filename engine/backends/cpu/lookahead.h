#pragma once

#include <cstdint>

namespace traind::cpu {

constexpr int64_t kLineFloats = 16;  // In a cache line.

// An output of this many floats would be out of the caches before it is read, so fetching its old contents is waste.
constexpr int64_t kBypassFloats = 2 << 20;

// Asks the cache for memory that will be needed soon, a little at a time, so that fetching overlaps arithmetic. The
// processor's own prefetcher loses track of kernels that walk many rows at once. It may run past a tensor's end.
struct Lookahead {
  const float* at = nullptr;
  int64_t pace = 0;  // In floats.

  void advance() {
    for (int64_t offset = 0; offset < pace; offset += kLineFloats) __builtin_prefetch(at + offset);
    at += pace;
  }
};

}  // namespace traind::cpu
