#pragma once

#include "engine/runtime/backend.h"

namespace traind {

// The memory half of a back end that computes in host memory.
class HostBackend : public Backend {
 public:
  DeviceMemory allocate(int64_t bytes) final;
  void upload(std::span<const std::byte> from, std::byte* to) final;
  void download(const std::byte* from, std::span<std::byte> to) final;
};

}  // namespace traind
