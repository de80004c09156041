#pragma once

// Mixed precision is a property of memory, not of the graph: fused kernels compute in fp32 whatever they load and
// store.

#include "engine/graph/graph.h"

namespace traind {

// Both are by value.
struct Storage {
  std::vector<DType> of_value;    // How it is kept between kernels.
  std::vector<DType> as_operand;  // How a convolution or the like must be given it.
};

// Convolutions and the like take and give `precision`, and so do the activations and gradients on the way from one to
// the next. Weights, statistics, the optimiser's arithmetic and all that enters exp or log stay in fp32.
Storage choose_storage(const Graph& graph, DType precision);

}  // namespace traind
