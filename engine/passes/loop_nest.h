#pragma once

#include "engine/passes/program.h"

namespace traind {

// One loop of a fused kernel, and how far each operand moves with it, in elements.
struct Loop {
  int64_t extent = 1;
  bool reduced = false;
  std::vector<int64_t> strides;  // By operand.
};

// A fused launch's domain as few loops as its strides allow, ordered [outer..., reduced..., inner...]. No extent is 1.
// Inner loops are the kept ones after the last reduced axis; with no reduction, all loops are.
struct LoopNest {
  explicit LoopNest(const Launch& launch);

  // Operands are the inputs, then the outputs, then the dense position that ScalarOp::kIndex reads.
  int output_operand(int output) const { return input_count + output; }
  int index_operand() const { return operand_count - 1; }

  int input_count;
  int operand_count;
  int64_t result_count = 0;  // The elements of each reduction's result; 0 if the kernel has none.
  std::vector<Loop> loops;
};

}  // namespace traind
