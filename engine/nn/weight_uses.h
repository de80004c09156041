#pragma once

// Finds the layers of a finished or growing graph by the state that they read, whoever built them.

#include "engine/graph/graph.h"

namespace traind {

// A block of a weight, which is seen as a matrix with a row for each position of its first axis.
struct WeightBlock {
  std::string weight;
  int64_t first_row = 0;
  int64_t rows = 0;
  int64_t first_column = 0;
  int64_t columns = 0;
  bool is_transposed = false;
};

// The block of a state tensor of two or more axes that `matrix` is a view of, if it is one.
std::optional<WeightBlock> block_viewed_by(Value matrix);

// The name of the state tensor that `value` is the whole of, in the tensor's own shape, if there is one.
std::optional<std::string> tensor_viewed_by(Value value);

// One node's use of a state tensor, through any views.
struct WeightUse {
  enum Kind {
    kLinear,       // The right operand of a matrix product.
    kConvolution,  // The filter of a convolution with one group.
    kOther,
  };

  std::string weight;
  Kind kind;
  Value input;  // What a layer applies the weight to.
};

// In the order of the nodes.
std::vector<WeightUse> weight_uses(Graph& graph);

}  // namespace traind
