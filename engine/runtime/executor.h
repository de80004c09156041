#pragma once

#include "engine/runtime/state.h"

namespace traind {

// Names one run of an executor.
struct Ticket {
  int64_t run;
};

// A plan, compiled and bound to its addresses. Writing, running and reading take no memory and compile nothing.
//
// On a GPU, write() and run() only queue work. To keep it busy, start a step before collecting the one before:
//
//   executor.write(...);
//   const Ticket previous = std::exchange(latest, executor.run());
//   loss = executor.read_scalar(previous, "loss");
//
// State is always read and written after all runs so far. Executors may share an arena, so write every input before
// each run, and use no other executor in between.
class Executor {
 public:
  // The arena must already be large enough. The arena and `state` must keep their memory while the executor is in use.
  Executor(const ProgramPlan& plan, State& state, Arena& arena);

  // `bytes` must be exactly the tensor's size, and may be reused as soon as this returns.
  void write(std::string_view input, std::span<const std::byte> bytes);

  // Like write(), but a GPU uploads straight from `bytes`. They must lie in the back end's pinned_memory(), and stay
  // unchanged until wait_for_uploads() has returned.
  void write_pinned(std::string_view input, std::span<const std::byte> bytes);
  // Waits until all inputs so far have left the host, which is before their run starts.
  void wait_for_uploads() { program_->wait_for_uploads(); }

  template <typename Scalar>
  void write_scalar(std::string_view input, Scalar value) {
    write(input, std::as_bytes(std::span(&value, 1)));
  }

  Ticket run();

  // A run like any other, but it waits, and returns each launch's seconds. On a GPU these are the times between events
  // around plain launches, so small kernels look slower than they are in a captured graph.
  std::vector<double> run_timed();

  // Reads wait for the run, which must be one of the last kRunsKept. Without a ticket, they read the last run.
  void read(Ticket ticket, std::string_view output, std::span<std::byte> bytes) const;
  void read(std::string_view output, std::span<std::byte> bytes) const { read({runs_ - 1}, output, bytes); }
  float read_scalar(Ticket ticket, std::string_view output) const;
  float read_scalar(std::string_view output) const { return read_scalar({runs_ - 1}, output); }

 private:
  std::vector<std::byte*> locate_buffers(const ProgramPlan& plan, State& state, Arena& arena);
  void bind_ports(const Program& program, const std::vector<std::byte*>& starts, Binding& binding);

  Allocator& allocator_;
  std::vector<DeviceMemory> isolated_buffers_;
  std::vector<Buffer> inputs_;
  std::vector<Buffer> outputs_;
  std::unique_ptr<LoadedProgram> program_;
  size_t launch_count_;
  int64_t runs_ = 0;
};

}  // namespace traind
