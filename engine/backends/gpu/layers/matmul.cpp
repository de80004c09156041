#include "engine/backends/gpu/layers/gemm.h"

namespace traind::gpu {
namespace {

// The matrix's columns are whichever axis has the shorter stride, so that neighbouring threads read neighbours.
Operand operand(const View& view, int depth_axis) {
  const auto& [shape, strides, offset] = view.layout;
  const int inner = shape[1] == 1 || (shape[0] > 1 && strides[0] < strides[1]) ? 0 : 1;
  const int64_t row_stride = shape[1 - inner] > 1 ? strides[1 - inner] : 0;
  return {strided_matrix(view, shape[inner], row_stride, strides[inner]), inner == depth_axis};
}

}  // namespace

Product matmul_product(const Launch& launch) {
  const Shape& result = launch.outputs[0].layout.shape;
  return {.source = gemm_source(launch),
          .rows = result[0],
          .columns = result[1],
          .depth = launch.inputs[0].layout.shape[1],
          .left = operand(launch.inputs[0], 1),
          .right = operand(launch.inputs[1], 0),
          .result = strided_matrix(launch.outputs[0], result[1], result[1])};
}

}  // namespace traind::gpu
