#pragma once

// Mixed precision is a property of memory, not of the graph: fused kernels compute in fp32 whatever they load and
// store.

#include "engine/graph/graph.h"

namespace traind {

// Each vector is indexed by ValueId.
struct Storage {
  std::vector<DType> of_value;    // The value's type in memory, between kernels.
  std::vector<DType> as_operand;  // The type in which a kKernel op reads the value, but for its `fp32_inputs`.
  std::vector<bool> is_twinned;   // Whether the kernel that computes the value writes it in both of those types.
};

// Convolutions and the like take and give `precision`, and so do the activations and gradients on the way from one to
// the next. Weights, statistics, the optimiser's arithmetic and all that enters exp or log stay in fp32. So do a
// transformer's residual stream and its gradient, as under PyTorch's autocast: they grow with depth, and 16 bits would
// round away much of what each block adds. Integers, their casts, gathers and attention's bias are never narrowed.
Storage choose_storage(const Graph& graph, DType precision);

}  // namespace traind
