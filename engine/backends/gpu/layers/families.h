#pragma once

// The recipes behind layer_recipe(), but for gemm.h's.

#include "engine/backends/gpu/layers/mma.h"
#include "engine/backends/gpu/layers/source.h"

namespace traind::gpu {

// Whether the launch is a pass of a convolution that depthwise_recipe() can run.
bool is_depthwise(const Launch& launch);
Recipe depthwise_recipe(const Launch& launch, const DeviceInfo& device);

// Max or average pooling, or the gradient of either.
Recipe pooling_recipe(const Launch& launch, const DeviceInfo& device);

Recipe gather_recipe(const Launch& launch, const DeviceInfo& device);
Recipe gather_gradient_recipe(const Launch& launch, const DeviceInfo& device);

// Adds kernels/attention_masks.cuh to the source of an attention kernel.
void add_masks(Source& source, const Launch& launch);

// Appends the bias and the seeds to such a kernel's arguments.
std::vector<Argument> with_masks(const Launch& launch, std::vector<Argument> arguments);

Recipe attention_recipe(const Launch& launch, const DeviceInfo& device);
Recipe attention_gradient_recipe(const Launch& launch, const DeviceInfo& device);
Recipe attention_bias_gradient_recipe(const Launch& launch, const DeviceInfo& device);

// For matrix_recipe(). They take heads of up to 128 channels that are whole, aligned runs of 16 bytes.
std::optional<Recipe> attention_mma_recipe(const Launch& launch, const DeviceInfo& device, MatrixFamily family);
std::optional<Recipe> attention_gradient_mma_recipe(const Launch& launch, const DeviceInfo& device,
                                                    MatrixFamily family);

}  // namespace traind::gpu
