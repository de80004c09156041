#pragma once

#include "tests/emulator/host_compiler.h"

namespace traind::emulator {

constexpr std::byte kGarbage{0xff};  // Of it, every floating-point type makes a NaN.

// Runs a grid one block at a time, with a fiber for each thread.
class Multiprocessor {
 public:
  virtual ~Multiprocessor() = default;

  // Throws at the first fault, and leaves the rest of the grid undone.
  virtual void run(const LoadedKernel& kernel, const gpu::Grid& grid, void* const* arguments) = 0;
};

// Throws if a GPU would refuse to start the kernel so.
void check_launch(const LoadedKernel& kernel, const gpu::Grid& grid, int lanes);

// The arguments are as in Options.
std::unique_ptr<Multiprocessor> make_multiprocessor(int lanes, bool reversed, bool has_wrong_layout);

}  // namespace traind::emulator
