#pragma once

// A compound launch does the work of several launches, its steps. It gives what running them in order would, but a
// device can do so in one kernel, and need not store what only passes from one step to the next.

#include <set>

#include "engine/passes/program.h"

namespace traind {

// A place in the memory of a launch.
struct Argument {
  enum Kind { kInput, kOutput, kWorkspace } kind;
  int index = 0;
  int64_t byte_offset = 0;  // From the start of the view, whose own offset is already in its address.

  bool operator==(const Argument&) const = default;
};

struct Step {
  Launch launch;  // The buffers of its views mean nothing: the arguments say where they are.
  std::vector<Argument> inputs;
  std::vector<Argument> outputs;
};

// The attributes of the ops below.
struct Compound {
  std::vector<Step> steps;
  int64_t scratch_bytes = 0;  // The start of the workspace holds what only steps see. Their own workspace follows.

  // Where an argument of a step's own kernel is in the compound launch.
  Argument locate(const Step& step, Argument argument) const;
};

// A convolution or matmul with a prologue, which is a fused pass that makes its first input, with an epilogue, which is
// one over its result, or with both. An epilogue may work in place on the result. Null for any other op.
const OpDef* fused_product_op(const OpDef& product);

// Two fused passes over one domain: the first reduces each row, and the second uses that, as in a layer norm.
extern const OpDef kFusedRows;

// Fused passes, none of which touches what another writes.
extern const OpDef kFusedBatch;

// Whether the launch is one fused pass or several, with no product.
inline bool is_only_passes(const Launch& launch) {
  return launch.op == &kFused || launch.op == &kFusedRows || launch.op == &kFusedBatch;
}

// Null if the launch is not compound.
const Compound* compound_of(const Launch& launch);

// A step that reads what an earlier one wrote must read all of it, densely. No other launch may touch the buffers in
// `hidden`, which become scratch memory.
Launch make_compound(const OpDef& op, std::vector<Launch> steps, const Program& program,
                     const std::set<BufferId>& hidden = {});

// The step as a launch of the compound's program. Its scratch tensors are in the buffer of the compound's workspace.
Launch step_launch(const Launch& launch, const Step& step);

}  // namespace traind
