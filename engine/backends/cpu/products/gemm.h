#pragma once

// The one micro-kernel under matmul, attention and all passes of a convolution, and the one way to pack its operands.

#include <algorithm>
#include <cstdint>
#include <span>

#include "engine/backends/cpu/lookahead.h"
#include "engine/tensor/arithmetic.h"

namespace traind::cpu {

constexpr int64_t kTileRows = 6;

// A stride of an odd number of cache lines, whose multiples fall in different sets of the cache.
constexpr int64_t spread(int64_t floats) { return (ceil_div(floats, kLineFloats) | 1) * kLineFloats; }

// Where a matrix's rows start: evenly spaced, or as listed.
struct Rows {
  const float* origin;
  int64_t stride = 0;
  const int64_t* offsets = nullptr;

  const float* operator[](int64_t row) const { return origin + (offsets ? offsets[row] : row * stride); }
  Rows shifted(int64_t floats) const { return {origin + floats, stride, offsets}; }
};

struct Matrix {
  Rows at;
  int64_t rows;
  int64_t columns;
  int64_t column_stride = 1;

  // Requires evenly spaced rows.
  Matrix transposed() const { return {{at.origin, column_stride}, columns, rows, at.stride}; }
};

// A matrix cut into strips of columns. Its rows are padded to whole vectors, and what the padding holds does not
// matter.
struct Panels {
  float* data;
  int64_t width;
  int64_t row_stride;
  int64_t panel_stride;

  int64_t offset(int64_t column) const { return column / width * panel_stride + column % width; }
  Panels from(int64_t row, int64_t column = 0) const {
    return {data + row * row_stride + offset(column), width, row_stride, panel_stride};
  }
};

// A stretch of the summed axis. A convolution lists only the taps that are not padding, and so never multiplies zeros.
struct Segment {
  int64_t a_offset;  // In floats.
  int64_t b_row;
  int64_t length;
};

// c = a * b, or c += a * b, summed over the segments.
struct Product {
  int64_t rows;
  int64_t columns;
  std::span<const Segment> segments;
  Rows a;
  int64_t a_depth_stride = 1;
  Panels b;
  Rows c;
  bool accumulate = false;

  // About how many terms are summed in registers before they go to c. Rounding error grows with its square root.
  int64_t longest_sum = 256;

  // Matrices to prefetch while this product runs. If there are none, each tile prefetches the rows of a later tile.
  std::span<const Matrix> upcoming;
};

struct Gemm {
  int64_t lanes;
  int64_t panel_width;

  void (*multiply)(const Product& product);

  // Copies `from` to the columns of `to` that start at `first_column`.
  void (*pack)(const Matrix& from, const Panels& to, int64_t first_column);

  // Packs the transpose of a left factor into bands of kTileRows columns, each of which fits in L1. A band needs room
  // for 8 rows more than the matrix has.
  void (*pack_bands)(const Matrix& from, float* to, int64_t band_stride);

  // The layout that `multiply` reads fastest. It takes panel_floats(rows, columns).
  Panels panels(float* data, int64_t rows, int64_t columns) const {
    const int64_t row_stride = std::min(panel_width, round_up(columns, lanes));
    return {data, panel_width, row_stride, rows * row_stride};
  }
  int64_t panel_floats(int64_t rows, int64_t columns) const {
    return round_up(rows * round_up(columns, columns < panel_width ? lanes : panel_width), kLineFloats);
  }

  // Views a plain matrix as the right factor, without packing. Its rows must be padded to whole vectors.
  Panels in_place(float* data, int64_t row_stride) const { return {data, panel_width, row_stride, panel_width}; }
};

// Returns the kernels for this processor's best instruction set.
Gemm gemm();

}  // namespace traind::cpu
