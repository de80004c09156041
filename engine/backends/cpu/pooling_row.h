#pragma once

#include <span>
#include <vector>

#include "engine/backends/cpu/lookahead.h"

namespace traind::cpu {

// Along one axis, a position that a written one depends on. The three axes' offsets add up, and so do their taps.
struct PoolLink {
  int64_t offset;
  int64_t tap;
};
using PoolLinks = std::vector<PoolLink>;

// One row that a pooling pass writes: of y, or of dx.
struct PoolRow {
  const float* from;
  float* to;
  uint8_t* taps = nullptr;  // Max pooling writes them, and its gradient reads them.
  int64_t channels;
  int64_t origin;  // Where the sample starts in `from`.
  int64_t start;   // Where the row starts in `to`.
  std::span<const PoolLink> planes;
  std::span<const PoolLink> lines;
  std::span<const PoolLinks> columns;  // By pixel.
  int64_t first_tap = 0;               // Of the planes and lines.
  float share;                         // Of each tap in an average.
  bool bypasses_caches = false;

  // Both advance once a pixel.
  Lookahead next_read;
  Lookahead next_written;
};

using PoolFunction = void (*)(PoolRow row);

}  // namespace traind::cpu
