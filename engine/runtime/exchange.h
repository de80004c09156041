#pragma once

#include "engine/collectives/ranks.h"
#include "engine/runtime/backend.h"

namespace traind {

// Runs the collective launches of a back end's programs.
class Exchange {
 public:
  virtual ~Exchange() = default;

  // `op` is of kind kCollective.
  void run(const OpDef& op, std::span<float> bucket);

  // Throws if an all-reduce that seemed finished was aborted, so that results computed from it are wrong.
  virtual void check() {}

 protected:
  // Starts an all-reduce after the device's work so far. `turn` is below kSumsInFlight, and no unfinished one has it.
  virtual void begin(int turn, std::span<float> bucket) = 0;
  // Makes the device's later work wait for the all-reduce of that turn.
  virtual void finish(int turn, std::span<float> bucket) = 0;

 private:
  int64_t begun_ = 0;
  int64_t finished_ = 0;
};

// The kernel reads `exchange` at each run, and does nothing while it is null. `exchange` must outlive the kernel.
std::unique_ptr<Kernel> make_collective(const Launch& launch, const std::unique_ptr<Exchange>& exchange);

// An exchange for host memory, which all-reduces on a thread of its own. `ranks` must outlive it.
std::unique_ptr<Exchange> make_host_exchange(Ranks& ranks);

}  // namespace traind
