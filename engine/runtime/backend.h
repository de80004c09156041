#pragma once

// The seam between the engine and a kind of device. Addresses are the device's: only a back end may follow them.

#include <functional>
#include <memory>

#include "engine/memory/plan.h"

namespace traind {

// Where a launch's views start, their offsets included.
struct Addresses {
  std::vector<std::byte*> inputs;
  std::vector<std::byte*> outputs;
  std::byte* workspace = nullptr;

  template <typename Element = float>
  const Element* input(int index) const {
    return reinterpret_cast<const Element*>(inputs[index]);
  }
  template <typename Element = float>
  Element* output(int index) const {
    return reinterpret_cast<Element*>(outputs[index]);
  }
};

// One launch, compiled. It takes no memory of its own when it runs, and the same inputs give the same bits.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void run(const Addresses& addresses) = 0;
};

using DeviceMemory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

class Allocator;
class Ranks;

struct BoundInput {
  std::byte* address;
  int64_t bytes;
  std::byte* slot = nullptr;  // Only if the target stages inputs.
  int64_t staging_offset = 0;
};

struct BoundOutput {
  std::byte* address;
  int64_t bytes;
  std::array<int64_t, kRunsKept> staging_offsets;  // By turn.
};

// Where a plan's launches and ports are.
struct Binding {
  std::vector<Addresses> launches;
  std::vector<BoundInput> inputs;
  std::vector<BoundOutput> outputs;
};

// A whole program, ready to run. It owns the plan's staging memory. Runs take turns, 0 to kRunsKept - 1, with that.
class LoadedProgram {
 public:
  virtual ~LoadedProgram() = default;

  virtual void write(int input, std::span<const std::byte> bytes) = 0;

  // Counts the tensors' lives in `allocator`. `seconds` is empty, and this may return before the work is done; or it
  // receives each launch's time.
  virtual void run(int turn, Allocator& allocator, std::span<double> seconds) = 0;

  // Waits for the last run of that turn, and for no later one.
  virtual void read(int turn, int output, std::span<std::byte> bytes) = 0;
};

// Used from one thread, on which work takes effect in the order of the calls. It outlives its memory and kernels.
class Backend : public Target {
 public:
  virtual std::unique_ptr<Kernel> compile(const Launch& launch) = 0;

  // May use the plan's buffers as scratch memory, but writes no state.
  virtual std::unique_ptr<LoadedProgram> load(const ProgramPlan& plan, Binding binding) = 0;

  // From now on, the collectives of its programs are with these ranks, which must outlive it. Until then they change
  // nothing. It may wait for all ranks to join.
  virtual void join(Ranks& ranks) = 0;

  // Whether each tensor gets an allocation of its own, beyond the plan, so that a memory checker can see overruns.
  virtual bool isolates_tensors() const { return false; }

  // Zeroed, and really taken from the device: using it cannot fail later. Throws kResourceExhausted.
  virtual DeviceMemory allocate(int64_t bytes) = 0;

  // Both return when the copy is done.
  virtual void upload(std::span<const std::byte> from, std::byte* to) = 0;
  virtual void download(const std::byte* from, std::span<std::byte> to) = 0;
};

}  // namespace traind
