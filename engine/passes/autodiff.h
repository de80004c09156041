#pragma once

#include <functional>

#include "engine/graph/graph.h"

namespace traind {

// Called with a leaf's position in `leaves` once its gradient is complete. No node after that point reads the leaf, so
// the callback may append the leaf's update, which frees the gradient early.
using GradientReady = std::function<void(size_t leaf, Value gradient)>;

// Appends the gradients of the scalar `loss` to its graph, and returns them in the order of `leaves`. A leaf that the
// loss does not depend on has a gradient of zeros. Takes time linear in the graph, and no recursion.
Values differentiate(Value loss, const Values& leaves, const GradientReady& on_ready = {});

}  // namespace traind
