#pragma once

// What the kernels for kFusedRows and kFusedBatch can take.

#include "engine/backends/gpu/recipe.h"

namespace traind::gpu {

// Whether the two passes, which have one domain, can be the steps of kFusedRows.
bool can_share_rows(const Launch& first, const Launch& second, const DeviceInfo& device);

// CUDA allows a kernel 4 KiB of parameters, and HIP adds some of its own.
constexpr int64_t kBatchParameterBytes = 3584;

// What a pass adds to the parameters of kFusedBatch. Nothing if it cannot be in a batch.
std::optional<int64_t> batch_parameter_bytes(const Launch& pass, const DeviceInfo& device);

}  // namespace traind::gpu
