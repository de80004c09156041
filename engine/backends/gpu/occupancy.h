#pragma once

// A kernel that splits its work to fill the device must have all its blocks running at once: they are equally long,
// so a few more would double its time. It is compiled as a RESIDENT_KERNEL for the number that it counted on.

#include <algorithm>

#include "engine/tensor/arithmetic.h"

namespace traind::gpu {

// The blocks to count on for each multiprocessor, if a thread needs this many registers. More than 1,024 threads would
// gain a reduction nothing.
inline int64_t resident_blocks(int threads, int64_t registers) {
  constexpr int64_t kRegisters = 64 << 10;
  return std::clamp<int64_t>(kRegisters / (threads * round_up(registers, 8)), 1, 1024 / threads);
}

}  // namespace traind::gpu
