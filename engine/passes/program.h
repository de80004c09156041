#pragma once

// A step as back ends and the memory planner see it: kernel launches, in order, over strided views of buffers.

#include "engine/graph/op.h"
#include "engine/ops/scalar.h"

namespace traind {

using BufferId = int;

enum class BufferKind {
  kState,      // Outside the arena; found by name.
  kInput,      // Filled before the first launch.
  kOutput,     // Read after the last launch.
  kSlot,       // Receives the next run's input of the same name, while this run computes.
  kTemporary,  // Lives from its first launch to its last.
};

struct Buffer {
  BufferKind kind;
  int64_t bytes;
  std::string name;  // The port's name or, for a temporary, the layer's.
};

struct View {
  BufferId buffer;
  DType dtype;
  Layout layout;

  bool operator==(const View&) const = default;
};

// The outputs of a kKernel op share no memory with its inputs, and are dense unless the op `writes_strided`. A
// collective's input is its output.
struct Launch {
  const OpDef* op;
  std::any attributes;
  std::vector<View> inputs;
  std::vector<View> outputs;
  std::string label;
  std::optional<BufferId> workspace;

  template <typename Attributes>
  const Attributes& get() const {
    return std::any_cast<const Attributes&>(attributes);
  }

  // The FLOPs of a convolution, a matmul or attention; 0 for other ops.
  double flops() const;
  // The size of the launch's inputs and outputs, which is a lower bound on its memory traffic.
  int64_t bytes() const;
};

struct Program {
  std::vector<Buffer> buffers;
  std::vector<Launch> launches;

  BufferId add_buffer(Buffer buffer);
  double flops() const;
};

// Instruction i computes register i from earlier registers.
struct Instruction {
  ScalarOp op;
  std::vector<int> arguments;
  int input = 0;        // For kLoad.
  double constant = 0;  // For kConstant.
};

struct Store {
  int source;  // A register.
  int output;  // kMoments also writes the next output.
  Reduction reduction = Reduction::kNone;
};

// The attributes of kFused. The instructions run at every position of the domain, which the inputs broadcast to.
// An output may be the very view that an input is: at each position, all loads come before all stores.
// The outputs of reductions are dense, and all have one shape.
struct FusedKernel {
  Shape domain;
  std::vector<Instruction> instructions;
  std::vector<Store> stores;
};

extern const OpDef kFused;

// One line a launch.
std::string to_string(const Program& program);

}  // namespace traind
