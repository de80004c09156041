#pragma once

#include <cstdint>
#include <string>

namespace traind::gpu {

// The properties of a GPU that kernels and plans depend on. The GPU need not be present.
struct DeviceInfo {
  std::string name;          // "NVIDIA H100 80GB HBM3".
  std::string architecture;  // "sm_90", "gfx90a".
  int lanes;                 // The warp size: 32 or 64.
  int multiprocessors;
  int64_t memory_bytes;
  bool has_bf16;
};

}  // namespace traind::gpu
