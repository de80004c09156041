#pragma once

// The host side of kernels/mma.cuh.

#include <optional>

#include "engine/backends/gpu/layers/source.h"

namespace traind::gpu {

enum class MatrixFamily {
  kNvidia,  // mma.sync, with ldmatrix and cp.async.
  kCdna,    // MFMA.
  kRdna,    // WMMA.
};

// The matrix instructions that our kernels may use on the device for operands of this type, if any.
std::optional<MatrixFamily> matrix_family(const DeviceInfo& device, DType dtype);

// How the launch runs on our kernels that use matrix instructions, if the device has those and a kernel suits. The
// tuner checks it against layer_recipe() before use. It needs no more workspace than that recipe does.
//
// A product with fused passes has a recipe if one kernel can carry them all. That may need workspace for reductions.
std::optional<Recipe> matrix_recipe(const Launch& launch, const DeviceInfo& device);

// The convolution or matmul of a launch that has fused passes around one. Null for any other launch.
const Step* product_step(const Launch& launch);

// Adds mma.cuh to a source whose T is `dtype`.
Source& add_mma(Source& source, MatrixFamily family, DType dtype);

}  // namespace traind::gpu
