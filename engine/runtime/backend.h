#pragma once

// The interface between the engine and a kind of device. Only a back end may dereference its device addresses.

#include <functional>
#include <memory>
#include <memory_resource>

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

// A whole program, ready to run. It owns the plan's staging memory, in which a run's `turn`, 0 to kRunsKept - 1,
// selects the place for its outputs.
class LoadedProgram {
 public:
  virtual ~LoadedProgram() = default;

  virtual void write(int input, std::span<const std::byte> bytes) = 0;

  // See Executor for both.
  virtual void write_pinned(int input, std::span<const std::byte> bytes) { write(input, bytes); }
  virtual void wait_for_uploads() {}

  // Runs the program, and reports its live bytes to `allocator`. If `seconds` is empty, this may return before the work
  // is done. Otherwise it waits, and stores each launch's time there.
  virtual void run(int turn, Allocator& allocator, std::span<double> seconds) = 0;

  // Waits for the last run of that turn, and for no later one.
  virtual void read(int turn, int output, std::span<std::byte> bytes) = 0;
};

// A back end is used from one thread, and runs work in call order. It must outlive its memory and
// kernels.
class Backend : public Target {
 public:
  virtual std::unique_ptr<Kernel> compile(const Launch& launch) = 0;

  // May use the plan's buffers as scratch memory, but writes no state.
  virtual std::unique_ptr<LoadedProgram> load(const ProgramPlan& plan, Binding binding) = 0;

  // Makes the programs' collectives run over `ranks`, which must outlive the back end. Before this call, collectives do
  // nothing. May block until all ranks have joined.
  virtual void join(Ranks& ranks) = 0;

  // Whether each tensor gets an allocation of its own, beyond the plan, so that a memory checker can see overruns.
  virtual bool isolates_tensors() const { return false; }

  // Returns zeroed memory that is already committed, so using it cannot fail later. Throws kResourceExhausted.
  virtual DeviceMemory allocate(int64_t bytes) = 0;

  // Host memory that the device reads without a staging copy. It is not counted as the device's.
  virtual std::pmr::memory_resource* pinned_memory() { return std::pmr::new_delete_resource(); }

  // upload() and download() block until the copy is done.
  virtual void upload(std::span<const std::byte> from, std::byte* to) = 0;
  virtual void download(const std::byte* from, std::span<std::byte> to) = 0;
};

}  // namespace traind
