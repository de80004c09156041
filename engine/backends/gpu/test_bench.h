#pragma once

#include "engine/backends/gpu/transfers.h"

namespace traind::gpu {

// Tries kernels for one launch of a kKernel op, in the launch's own buffers. It takes no device memory, and a few MiB
// of the host's whatever the tensors' size.
class TestBench {
 public:
  // Fills the inputs with seeded values, except those that are state, which are used as they are.
  TestBench(Driver& driver, Transfers& transfers, const Program& program, const Launch& launch,
            const Addresses& addresses);

  // Takes the kernel's results as the right ones. False if they could tell nothing: all zero, or not finite.
  bool trust(Kernel& kernel);

  // The first wrong value of the kernel, in words, if there is one. Large outputs are compared in evenly spread pieces.
  std::optional<std::string> find_difference(Kernel& kernel);

  // Of one run, as a captured graph if `capture`. The kernel must have run before.
  double seconds(Kernel& kernel, bool capture);

 private:
  void seed(int input);
  std::vector<std::vector<float>> results_of(Kernel& kernel);
  std::vector<float> sample(int output);

  Driver& driver_;
  Transfers& transfers_;
  const Program& program_;
  const Launch& launch_;
  const Addresses& addresses_;
  std::vector<std::vector<float>> expected_;  // By output.
};

}  // namespace traind::gpu
