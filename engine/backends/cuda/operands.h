#pragma once

#include "engine/passes/program.h"

namespace traind::gpu::cuda {

// The workspace that the libraries get for split-K reductions. NVIDIA recommends this size for cuBLASLt on Hopper.
constexpr int64_t kBaseWorkspaceBytes = int64_t{32} << 20;

// The largest power of two, up to `limit`, that the view's address is a multiple of. Buffers start on 256 bytes.
inline int64_t alignment_of(const View& view, int64_t limit) {
  const int64_t bytes = view.layout.offset * size_of(view.dtype) | limit;
  return bytes & -bytes;
}

}  // namespace traind::gpu::cuda
