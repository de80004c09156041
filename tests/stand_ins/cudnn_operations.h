#pragma once

// What cuDNN's tensors and operations mean, by its documents.

#include "tests/stand_ins/cudnn_descriptor.h"
#include "tests/stand_ins/tensor.h"

namespace traind::stand_ins::cudnn {

struct Operand : Tensor {
  int64_t id;
  int64_t alignment;
  bool is_virtual;
  bool is_by_value;
};

struct Operation {
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
  // From the inputs' values to the outputs', which start as zeros.
  std::function<void(const std::vector<Values>& inputs, std::vector<Values>& outputs)> compute;
  bool is_convolution = false;
};

// Finalizes a tensor, an operation, or an operation's settings. Empty for any other kind of descriptor.
std::any meaning_of_graph_part(Descriptor& descriptor);

// The same for a convolution's settings and its three operations.
std::any meaning_of_convolution(Descriptor& descriptor);

}  // namespace traind::stand_ins::cudnn
