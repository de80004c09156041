#pragma once

#include "engine/backends/gpu/driver.h"

namespace traind::gpu {

// The pinned host memory that a back end holds for as long as it lives, besides its programs' staging.
constexpr int64_t kTransferBytes = 4 << 20;

// Blocking copies between the device and any host memory, in order with the compute stream's work.
class Transfers {
 public:
  explicit Transfers(Driver& driver) : driver_(driver) {}

  void upload(std::span<const std::byte> from, std::byte* to);
  void download(const std::byte* from, std::span<std::byte> to);

  // Waits for all work on the compute stream.
  void finish();

 private:
  Driver& driver_;
  DeviceMemory pinned_ = driver_.allocate_pinned(kTransferBytes);
  std::unique_ptr<Event> done_ = driver_.make_event();
};

}  // namespace traind::gpu
