#pragma once

// The one micro-kernel under matmul and all passes of a convolution.

#include <cstdint>
#include <span>

namespace traind::cpu {

constexpr int64_t kTileRows = 6;
constexpr int64_t kPanelWidth = 64;  // A panel is a packed matrix with rows of this many floats.

// A stretch of the summed axis. A convolution lists only the taps that are not padding, and so never multiplies zeros.
struct Segment {
  int64_t a_offset;   // In floats.
  int64_t panel_row;  // Where it starts in the panel.
  int64_t length;
};

// c = a * panel, or c += a * panel, summed over the segments.
struct TileProduct {
  const float* a;
  int64_t a_row_stride;
  int64_t a_depth_stride;
  const float* panel;
  std::span<const Segment> segments;
  float* c;
  int64_t c_row_stride;
  int64_t rows;     // At most kTileRows.
  int64_t columns;  // At most kPanelWidth. What the panel holds beyond them does not matter.
  bool accumulate;
  int64_t longest_sum = 1024;  // Terms added in a row before c takes them. Rounding error grows with its square root.
};

struct Gemm {
  void (*multiply)(const TileProduct& product);

  // Copies a strided matrix into a panel.
  void (*pack)(const float* from, int64_t row_stride, int64_t column_stride, int64_t rows, int64_t columns, float* to);
};

// For this processor's best instruction set.
Gemm gemm();

// Builds a list of segments in given memory, joining each to the one before where it can.
class SegmentList {
 public:
  SegmentList(Segment* memory, int64_t a_depth_stride) : memory_(memory), a_depth_stride_(a_depth_stride) {}

  void add(const Segment& segment) {
    if (count_ > 0) {
      Segment& last = memory_[count_ - 1];
      if (segment.panel_row == last.panel_row + last.length &&
          segment.a_offset == last.a_offset + last.length * a_depth_stride_) {
        last.length += segment.length;
        return;
      }
    }
    memory_[count_++] = segment;
  }

  std::span<const Segment> segments() const { return {memory_, count_}; }

 private:
  Segment* memory_;
  int64_t a_depth_stride_;
  size_t count_ = 0;
};

}  // namespace traind::cpu
