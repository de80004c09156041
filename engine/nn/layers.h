#pragma once

// Layers have PyTorch's parameter names and mathematics, and take channels-last input.

#include "engine/nn/scope.h"

namespace traind {

struct ConvLayer {
  int64_t out;
  int64_t kernel;  // Odd: the padding keeps the size, but for the stride.
  int64_t stride = 1;
};

// Has no bias. Starts from He's normal distribution over the fan-out, as in timm's convolutional networks.
Value conv(const Scope& scope, Value x, const ConvLayer& layer);

// Training normalises by the batch and updates the running statistics. Evaluation normalises by those.
Value batch_norm(const Scope& scope, Value x, double initial_scale = 1);

// [rows, in] to [rows, out].
Value linear(const Scope& scope, Value x, int64_t out);

}  // namespace traind
