#pragma once

// A kernel that splits its work to fill the device must have all its blocks resident at once: they take equally long,
// so a second wave would double its time. It is compiled as a RESIDENT_KERNEL for the occupancy that it assumes.

#include <algorithm>

#include "engine/tensor/arithmetic.h"

namespace traind::gpu {

// The blocks that fit on one multiprocessor if a thread needs this many registers. The result stops at 1,024 threads,
// as more would gain a reduction nothing.
inline int64_t resident_blocks(int threads, int64_t registers) {
  constexpr int64_t kRegisters = 64 << 10;
  return std::clamp<int64_t>(kRegisters / (threads * round_up(registers, 8)), 1, 1024 / threads);
}

}  // namespace traind::gpu
