#pragma once

#include "engine/backends/cpu/fused/machine.h"
#include "engine/passes/program.h"

namespace traind::cpu {

// One value of a fused kernel, in the machine's operations.
struct Term {
  Code code;                   // With the first argument in the accumulator. kLoad for those with no arguments.
  std::vector<int> arguments;  // Earlier terms.
  MapFunction function = nullptr;

  ScalarOp leaf = ScalarOp::kLoad;  // Or kConstant or kIndex.
  int input = 0;
  float constant = 0;

  bool is_constant(float value) const { return leaf == ScalarOp::kConstant && constant == value; }
};

// A fused kernel with each value once, and with the chains that the machine has one operation for replaced by it.
// Terms that nothing needs may remain.
struct Terms {
  explicit Terms(const FusedKernel& kernel);

  // A bound on their number.
  static int64_t most_for(const FusedKernel& kernel);

  std::vector<Term> terms;
  std::vector<Store> stores;  // Their sources are terms.
};

}  // namespace traind::cpu
