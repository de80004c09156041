#pragma once

#include <cuda_runtime_api.h>

#include "engine/backends/gpu/driver.h"

namespace traind::gpu::cuda {

// Opens NCCL, which a job on one GPU never needs, and returns its version.
std::string load_nccl();

// Implements Driver::connect() for the calling thread's GPU. All-reduces are queued on `stream`.
std::unique_ptr<Communicator> connect_nccl(Ranks& ranks, cudaStream_t stream);

}  // namespace traind::gpu::cuda
