#pragma once

// The libraries' view of memory. They compute in fp32 on dense copies, and share no code with traind's kernels.

#include <vector>

#include "engine/tensor/type.h"

namespace traind::stand_ins {

using Extents = std::vector<int64_t>;
using Values = std::vector<float>;  // In row-major order.

struct Tensor {
  DType dtype;
  Extents extents;
  Extents strides;

  int64_t count() const;
  // From its first element to the end of its last.
  int64_t bytes() const;
  // Each element's distance from the first, in row-major order.
  Extents offsets() const;
  // The same memory, with these axes in this order.
  Tensor permuted(const std::vector<int>& axes) const;

  Values load(const void* start) const;
  void store(const Values& values, void* start) const;
};

// [rows, inner] times [inner, columns], added to `c`.
void multiply(const float* a, const float* b, float* c, int64_t rows, int64_t inner, int64_t columns);

// Keeps the 10 bits of the fraction that tensor cores read of an fp32 value.
void round_to_tf32(Values& values);

// Changes the values a little, and differently each time, as atomic additions would.
void jitter(Values& values);

// Applies an engine's fault to its results: `nan` always, and `large` if an input was beyond 100. `poison` throws.
void spoil(const std::string& fault, const Values& input, Values& results);

// Fills a workspace with NaNs, as a kernel may leave anything there.
void scribble(void* workspace, int64_t bytes);

}  // namespace traind::stand_ins
