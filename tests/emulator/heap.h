#pragma once

#include <algorithm>
#include <map>
#include <new>

#include "tests/emulator/multiprocessor.h"

namespace traind::emulator {

// The live allocations of one kind.
class Heap {
 public:
  std::byte* allocate(int64_t bytes) {
    // Pages past this are left alone, so that a test of huge strides needs no huge memory.
    constexpr int64_t kMostGarbage = 256 << 20;
    auto* start = static_cast<std::byte*>(operator new(bytes, kBoundary));
    std::fill_n(start, std::min(bytes, kMostGarbage), kGarbage);
    used_ += sizes_[start] = bytes;
    return start;
  }

  void free(std::byte* start) {
    used_ -= sizes_.extract(start).mapped();
    operator delete(start, kBoundary);
  }

  bool holds(const std::byte* start, int64_t bytes) const {
    const auto after = sizes_.upper_bound(start);
    return after != sizes_.begin() && start + bytes <= std::prev(after)->first + std::prev(after)->second;
  }

  bool starts_at(const std::byte* start) const { return sizes_.contains(start); }
  int64_t used() const { return used_; }

 private:
  static constexpr std::align_val_t kBoundary{256};

  std::map<const std::byte*, int64_t> sizes_;
  int64_t used_ = 0;
};

}  // namespace traind::emulator
