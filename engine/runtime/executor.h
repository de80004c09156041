#pragma once

#include "engine/runtime/state.h"

namespace traind {

// A plan, compiled and bound to its addresses. Writing, running and reading take no memory and compile nothing.
//
// Executors may share an arena. So write every input before each run, and read the outputs before the next write.
class Executor {
 public:
  // The arena must already be large enough. It and `state` must keep their memory for as long as this runs.
  Executor(const ProgramPlan& plan, State& state, Arena& arena);

  // `bytes` must be exactly the tensor's size.
  void write(std::string_view input, std::span<const std::byte> bytes);
  void read(std::string_view output, std::span<std::byte> bytes) const;

  template <typename Scalar>
  void write_scalar(std::string_view input, Scalar value) {
    write(input, std::as_bytes(std::span(&value, 1)));
  }
  float read_scalar(std::string_view output) const;

  void run();

 private:
  struct BoundLaunch {
    std::unique_ptr<Kernel> kernel;
    Addresses addresses;
    int64_t live_bytes;
  };

  struct BoundPort {
    Buffer buffer;
    std::byte* address;
  };

  std::byte* port(BufferKind kind, std::string_view name, size_t bytes) const;

  Allocator& allocator_;
  std::vector<BoundLaunch> launches_;
  std::vector<BoundPort> ports_;
};

}  // namespace traind
