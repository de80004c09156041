#pragma once

// A GPU made of the host's compiler and one core. It runs the real kernel source, and is as unkind as a GPU may be:
//
// - Fresh device memory, and each block's shared memory, hold garbage.
// - A warp runs as far as it can before the next one starts, so a missing barrier gives a wrong result.
// - An asynchronous copy spoils its target at once, and its data lands only when its thread waits for it.
// - Queued work runs only when the host waits for it, and only what that wait depends on; see Options::eager_copies.
// - Divergent barriers and shuffles, misaligned accesses, bad grids and misuse by the host throw kInternal. As on a
//   GPU, a kernel's fault is reported by a later wait, and by all after it.
//
// In a program that is linked with AddressSanitizer, kernels are compiled with it. Nothing here shows races between
// blocks, inline assembly or speed.

#include "engine/backends/gpu/driver.h"

namespace traind::emulator {

struct Options {
  int lanes = 32;
  int multiprocessors = 2;
  int64_t memory_bytes = int64_t{8} << 30;
  bool reversed = false;      // Blocks, warps and lanes run from the last to the first.
  bool eager_copies = false;  // The copy and exchange streams run as early as their events allow, not as late.
  int devices = 1;
  std::string architecture;       // Such as "sm_80", for its matrix instructions. By default, one that has none.
  bool has_wrong_layout = false;  // Matrix instructions lay out their results otherwise than the manuals say.

  // Stand-ins for a vendor's libraries.
  std::function<std::vector<gpu::Candidate>(gpu::Driver& driver, const Launch& launch)> candidates;
  int64_t library_workspace_bytes = 0;
  bool has_communicator = false;  // Like NCCL, it only queues a sum. The ranks make it when the exchange stream runs.

  // The memory that other programs hold on the device.
  std::function<int64_t()> foreign_bytes = [] { return 0; };
};

// It outlives its drivers. Their events measure a clock that advances with each emulated thread.
std::unique_ptr<gpu::Platform> make_platform(Options options = {});

}  // namespace traind::emulator
