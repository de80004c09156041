#pragma once

#include "engine/backends/cpu/fused/machine.h"
#include "engine/backends/cpu/fused/tiling.h"

namespace traind::cpu {

// One value of a fused kernel, in the machine's operations.
struct Term {
  Code code;                   // kLoad for a leaf, which has no arguments.
  std::vector<int> arguments;  // Earlier terms. If the code reads the accumulator, the first argument is there.
  MapFunction function = nullptr;

  ScalarOp leaf = ScalarOp::kLoad;  // kLoad, kConstant or kIndex.
  int operand = 0;
  float constant = 0;

  bool varies = false;  // Whether the value differs between the tiles of a task.
  int uses = 0;

  bool is_constant(float value) const { return leaf == ScalarOp::kConstant && constant == value; }
};

// Whether the term is like x - mean, and varies.
bool is_difference_of_leaves(const Term& term, const std::vector<Term>& terms);

// A fused kernel after common subexpression elimination, with each chain that the machine has one operation for
// replaced by that operation. Unused terms are not removed.
struct Terms {
  Terms(const FusedKernel& kernel, const LoopNest& nest, const Tiling& tiling);

  // An upper bound on the number of terms.
  static int64_t most_for(const FusedKernel& kernel);

  std::vector<Term> terms;
  std::vector<Store> stores;  // Their sources are terms.
};

}  // namespace traind::cpu
