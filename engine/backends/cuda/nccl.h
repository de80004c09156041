#pragma once

#include <cuda_runtime_api.h>

#include "engine/backends/gpu/driver.h"

namespace traind::gpu::cuda {

// Opens NCCL, which a job on one GPU never needs, and connects the calling thread's GPU to the other ranks'. Its sums
// are queued on `stream`. Throws kFailedPrecondition if the library is not installed.
std::unique_ptr<Communicator> connect_nccl(Ranks& ranks, cudaStream_t stream);

}  // namespace traind::gpu::cuda
