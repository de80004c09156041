#pragma once

#include "base/file.h"

namespace traind::stand_ins {

constexpr int64_t kDeviceBytes = int64_t{8} << 30;

// This process's share of one GPU's memory. Other processes see it for as long as this one lives.
class MemoryLedger {
 public:
  explicit MemoryLedger(const std::string& gpu);

  int64_t free_bytes() const;

  // Throws kNoMemory if the GPU has too little. A negative count gives memory back.
  void take(int64_t bytes);

 private:
  std::filesystem::path folder_;
  File own_;  // Locked, and as long as the share is large. It has no data, so it takes no room on the disk.
  int64_t bytes_ = 0;
};

}  // namespace traind::stand_ins
