#pragma once

#include "engine/backends/gpu/backend.h"
#include "engine/backends/gpu/own_kernels.h"
#include "engine/backends/gpu/transfers.h"

namespace traind::gpu {

// Chooses between our kernel and the vendor's libraries'. A launch gets the pinned choice, else the cached one, else
// the fastest candidate that agrees with our kernel. State is only ever read, so where it is all zero nothing can be
// checked, and our kernel is used. All that a tuner is given must outlive it.
class Tuner {
 public:
  Tuner(Driver& driver, OwnKernels& own_kernels, Transfers& transfers, const BackendOptions& options);

  // By launch, and ready to be captured; null for a collective. Overwrites any of the program's buffers but its state.
  std::vector<std::shared_ptr<Kernel>> choose(const Program& program, const std::vector<Addresses>& addresses);

  const Choices& choices() const { return choices_; }
  void pin(const Choices& choices) { choices_.insert(choices.begin(), choices.end()); }
  int64_t tuned_count() const { return tuned_count_; }
  int64_t wrong_count() const { return wrong_count_; }

 private:
  struct Contest;

  void recall(Contest& contest);
  void hold(Contest& contest, const Program& program);
  std::unique_ptr<Kernel> start(const Contest& contest, const Candidate& candidate);

  Driver& driver_;
  OwnKernels& own_kernels_;
  Transfers& transfers_;
  const BackendOptions& options_;
  DiskCache cache_;
  Choices choices_;
  int64_t tuned_count_ = 0;
  int64_t wrong_count_ = 0;
};

}  // namespace traind::gpu
