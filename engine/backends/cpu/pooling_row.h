#pragma once

#include <span>
#include <vector>

#include "engine/backends/cpu/lookahead.h"

namespace traind::cpu {

// A position along one axis that a written position reads. The offsets of the three axes add up, and so do their taps.
struct PoolLink {
  int64_t offset;
  int64_t tap;
};
using PoolLinks = std::vector<PoolLink>;

// One row that a pooling pass writes: of y, or of dx.
struct PoolRow {
  const float* from;
  float* to;
  uint8_t* taps = nullptr;  // The winning taps, which max pooling writes and its gradient reads.
  int64_t channels;
  int64_t origin;  // Where the sample starts in `from`.
  int64_t start;   // Where the row starts in `to`.
  std::span<const PoolLink> planes;
  std::span<const PoolLink> lines;
  std::span<const PoolLinks> columns;  // By pixel.
  int64_t first_tap = 0;               // The sum of the first taps of `planes` and `lines`.
  float share;                         // The weight of each tap in an average.
  bool bypasses_caches = false;

  // The two prefetchers advance once for each pixel.
  Lookahead next_read;
  Lookahead next_written;
};

using PoolFunction = void (*)(PoolRow row);

}  // namespace traind::cpu
