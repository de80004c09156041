#pragma once

// The host side of kernels/gemm.cuh, which matmul and convolution share.

#include "engine/backends/gpu/layers/source.h"

namespace traind::gpu {

// A view of a tensor, as kernels/matrix.cuh defines it.
struct Matrix {
  std::string type;  // The kernel's type for the matrix. Empty if the strides below describe it.
  int vector;        // The elements of a row that one access may take.
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  int64_t part_stride = 0;
};

// Returns the number of elements in 16 bytes if it divides all `counts`, else 1. Other widths are too rare to compile.
int matrix_vector(DType dtype, std::initializer_list<int64_t> counts);

// `parts` matrices side by side in memory, each `part_stride` after the last.
Matrix strided_matrix(const View& view, int64_t columns, int64_t row_stride, int64_t column_stride = 1,
                      int64_t part_stride = 0);

struct Operand {
  Matrix matrix;
  bool depth_is_columns;
};

// The left operand is the launch's input `left_input`, the right one is the other, and the result is its output.
struct Product {
  int64_t rows;
  int64_t columns;
  int64_t depth;  // The largest depth of any part.
  int64_t parts = 1;
  Operand left;
  Operand right;
  Matrix result;
  int left_input = 0;
  std::string depth_of_part = "sizes.depth";  // An expression, which may use `part`.
};

// A Source with matrix.cuh, for the definitions of further matrices.
Source gemm_source(const Launch& launch);

Recipe gemm_recipe(const Launch& launch, const DeviceInfo& device, Source source, const Product& product);

}  // namespace traind::gpu
