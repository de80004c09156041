#pragma once

// Dynamic loss scaling for fp16, as in PyTorch's GradScaler, with every decision made on the device.

#include "engine/runtime/state.h"

namespace traind {

constexpr const char* kLossScale = "loss_scale";  // The name of the state that holds the scale.

// What the loss is multiplied by.
Value declare_loss_scale(Graph& graph, StateTable& state);

// Halves the scale if `all_finite` is 0, and doubles it after 2,000 steps in which it was 1.
void adapt_loss_scale(Value scale, Value all_finite, StateTable& state);

}  // namespace traind
