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

  // Throws if a sum that seemed finished was given up, so that what follows from it is wrong.
  virtual void check() {}

 protected:
  // The sum follows the device's work so far. `turn` is below kSumsInFlight, and no unfinished sum has it.
  virtual void begin(int turn, std::span<float> bucket) = 0;
  // The device's later work follows that turn's sum.
  virtual void finish(int turn, std::span<float> bucket) = 0;

 private:
  int64_t begun_ = 0;
  int64_t finished_ = 0;
};

// Runs a collective launch with `exchange`, as it is at that time. While that is null, it does nothing.
std::unique_ptr<Kernel> make_collective(const Launch& launch, const std::unique_ptr<Exchange>& exchange);

// For host memory: sums on a thread of its own. `ranks` must outlive it.
std::unique_ptr<Exchange> make_host_exchange(Ranks& ranks);

}  // namespace traind
