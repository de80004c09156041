#pragma once

#include "engine/backends/gpu/own_kernels.h"
#include "engine/backends/gpu/recorder.h"

namespace traind::gpu {

// Fills a launch's input, which `view` describes, with seeded values between `low` and `high`.
Recipe seed_recipe(const View& view, int input, double low, double high, const DeviceInfo& device);

// The parts of a back end that it takes to try a kernel.
struct BenchTools {
  Driver& driver;
  OwnKernels& own_kernels;
  Transfers& transfers;
  Recorder& recorder;
};

// Tries kernels for one launch of a kKernel op, in the launch's own buffers. It takes no device memory, and a few MiB
// of the host's whatever the tensors' size.
//
// The inputs get seeded values, except those that are state, which are used as they are. State that is all zero would
// hide any fault, so it is seeded too, until restore_state(). Each kernel is tried on large values, which show overflow
// inside it, and then on small ones. A product with fused passes gets only the small ones, as an activation may magnify
// the rounding of a large sum without bound.
class TestBench {
 public:
  TestBench(BenchTools tools, const Program& program, const Launch& launch, const Addresses& addresses,
            int64_t workspace_bytes)
      : tools_(tools), program_(program), launch_(launch), addresses_(addresses), workspace_bytes_(workspace_bytes) {}

  // Must be called after trust(), before the state is used. If it throws, the state is lost.
  void restore_state();

  // Runs the kernel and keeps its results as the reference. Returns false if they are all zero or not finite.
  bool trust(Kernel& kernel);

  // Runs the kernel and describes its first wrong value, if any. Large outputs are sampled in evenly spread pieces.
  std::optional<std::string> find_difference(Kernel& kernel);

  // The time of the last run in trust() or find_difference(), including the host's launch latency.
  double rough_seconds() const { return rough_seconds_; }

  // The time of one run, as the best of several in a captured graph. The kernel must have run before. Unless
  // `is_trusted`, a failed capture throws.
  double seconds(Kernel& kernel, bool is_trusted);

 private:
  enum Scale { kLarge, kSmall };
  using Results = std::vector<std::vector<float>>;  // By output.

  void find_zero_state();
  void seed(Scale scale);
  void seed_compound();
  void fill(int input, double low, double high);
  void attend();
  Results results_of(Kernel& kernel, Scale scale);
  std::vector<float> sample(int output);

  BenchTools tools_;
  const Program& program_;
  const Launch& launch_;
  const Addresses& addresses_;
  int64_t workspace_bytes_;
  std::map<BufferId, std::byte*> zero_state_;  // Where each such buffer starts.
  std::array<Results, 2> expected_;            // By scale. Empty where our own results are of no use.
  double rough_seconds_ = 0;
};

}  // namespace traind::gpu
