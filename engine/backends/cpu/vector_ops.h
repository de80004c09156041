#pragma once

// The instructions of the CPU's fused kernels: loops over short runs of floats, compiled for each instruction set.

#include <cstdint>

#include "engine/ops/scalar.h"

namespace traind::cpu {

// `result` may be the very run that an operand is. Operands that the op lacks are not read.
using MapFunction = void (*)(float* result, const float* a, const float* b, const float* c, int64_t count);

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
  MapFunction (*map)(ScalarOp op);  // Null for the ops that have no operands.
  MapFunction multiply_add;         // a * b + c
  Reducer (*reducer)(Reduction reduction);
};

// For this processor's best instruction set.
VectorOps vector_ops();

}  // namespace traind::cpu
