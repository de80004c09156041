#pragma once

#include <cstdint>

namespace traind::cpu {

constexpr int64_t kLineFloats = 16;  // In a cache line.

// An output of this many floats would be out of the caches before it is read, so fetching its old contents is waste.
constexpr int64_t kBypassFloats = 2 << 20;

// A software prefetcher, which requests a little memory at a time so that fetching overlaps arithmetic. The hardware
// prefetcher loses track of kernels that walk many rows at once. `at` may run past a tensor's end.
struct Lookahead {
  const float* at = nullptr;
  int64_t pace = 0;  // In floats.

  void advance() {
    for (int64_t offset = 0; offset < pace; offset += kLineFloats) __builtin_prefetch(at + offset);
    at += pace;
  }
};

}  // namespace traind::cpu
