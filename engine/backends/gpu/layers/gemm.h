#pragma once

// The host side of the product kernels, which matmul and convolution share.

#include "engine/backends/gpu/layers/mma.h"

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
  // Narrow accesses are many, and their addresses take the registers that the most sums would need.
  bool is_narrow() const { return std::min(left.matrix.vector, right.matrix.vector) < 4; }

  Source source;  // From gemm_source(), with the definitions of the matrices' types.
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

Product matmul_product(const Launch& launch);

// Implicit GEMM, for any convolution.
Product conv_product(const Launch& launch);
Product conv_input_gradient_product(const Launch& launch);
Product conv_weight_gradient_product(const Launch& launch);

// The plain kernel. See carried.h for the one on matrix instructions.
Recipe gemm_recipe(const Launch& launch, const DeviceInfo& device, const Product& product);

// The rest is what those two share.

struct Tiling {
  int rows;
  int columns;
  int64_t slice;
  int64_t blocks;  // The blocks in one split.
  int64_t split_depth;
  int64_t splits;
};

struct SplitLimits {
  int64_t blocks;  // Those that the device runs at once.
  int64_t least_depth;
  int64_t splits = INT64_MAX;
};

// Splits the depth, in whole slices, as far as fills the device with such tiles.
Tiling split(const Product& product, int rows, int columns, int64_t slice, const SplitLimits& limits);
int64_t plain_splits(const Product& product, const DeviceInfo& device);

// The product's source with its sizes, matrices and tile, and the recipe for a kernel that has been added to that.
Source tiled_source(const Launch& launch, const Product& product, const Tiling& tiling);
Recipe tiled_recipe(const Launch& launch, const Product& product, const Tiling& tiling, const Source& source,
                    int threads);

}  // namespace traind::gpu
