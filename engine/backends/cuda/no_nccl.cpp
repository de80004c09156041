// For a build that did not find NCCL's header.

#include "engine/backends/cuda/nccl.h"

namespace traind::gpu::cuda {

std::string load_nccl() {
  fail(ErrorCode::kUnimplemented, "traind was built without NCCL; install it and build again");
}

std::unique_ptr<Communicator> connect_nccl(Ranks& /*ranks*/, cudaStream_t /*stream*/) {
  load_nccl();
  return nullptr;
}

}  // namespace traind::gpu::cuda
