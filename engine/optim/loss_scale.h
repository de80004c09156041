#pragma once

// Dynamic loss scaling for fp16, as in PyTorch's GradScaler, with every decision made on the device.

#include "engine/runtime/state.h"

namespace traind {

constexpr const char* kLossScale = "loss_scale";  // The name of the state that holds it.

struct ScaledGradients {
  Values gradients;  // Multiply each by inverse_scale where it is used, which fuses.
  Value inverse_scale;
  Value all_finite;  // If this is 0, the step must be skipped.
};

// Appends the gradients of the scaled loss, and the scale's update: it halves at an overflow, and doubles after 2,000
// steps without one.
ScaledGradients differentiate_scaled(Value loss, const Values& leaves, StateTable& state);

}  // namespace traind
