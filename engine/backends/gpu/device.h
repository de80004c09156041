#pragma once

#include <cstdint>
#include <string>

namespace traind::gpu {

// What kernels and plans depend on. It can also describe a device that is not there.
struct DeviceInfo {
  std::string name;          // "NVIDIA H100 80GB HBM3".
  std::string architecture;  // "sm_90", "gfx90a".
  int lanes;                 // Of a warp: 32 or 64.
  int multiprocessors;
  int64_t memory_bytes;
  bool has_bf16;
};

}  // namespace traind::gpu
