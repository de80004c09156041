#pragma once

// What fused kernels do outside the machine's own loop, compiled for each instruction set.

#include <cstddef>

#include "engine/ops/scalar.h"
#include "engine/tensor/type.h"

namespace traind::cpu {

// `result` may be the same array as an operand. Operands that the op does not have are not read.
using MapFunction = void (*)(float* result, const float* a, const float* b, int64_t count);

// How a tile of one operand lies in memory.
struct TileView {
  int64_t offset;
  int64_t rows;
  int64_t columns;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
};

// A reduction's state for a run of results. For kMoments, the means and the sums of squared deviations from them.
struct Partial {
  float* first;
  float* second;

  Partial operator+(int64_t offset) const { return {first + offset, second + offset}; }
};

struct Reducer {
  // Reduce a dense tile to one result for each column, or for each row.
  void (*down_columns)(const float* tile, int64_t rows, int64_t columns, Partial result);
  void (*along_rows)(const float* tile, int64_t rows, int64_t columns, Partial result);

  // Adds `part`, which has seen `part_count` values for each result, to `total`, which has seen `total_count`.
  void (*merge)(Partial total, int64_t total_count, Partial part, int64_t part_count, int64_t results);
};

struct VectorOps {
  MapFunction (*map)(ScalarOp op);  // Supports only the ops that the machine has no Code for.
  Reducer (*reducer)(Reduction reduction);
  // A tile holds the bits of an i32, and the value of a u8.
  void (*gather)(DType dtype, const std::byte* memory, const TileView& view, float* tile);
  void (*scatter)(const float* tile, const TileView& view, DType dtype, std::byte* memory);
  void (*write_positions)(const TileView& view, float* tile);
};

// Returns the functions for this processor's best instruction set.
VectorOps vector_ops();

}  // namespace traind::cpu
