#pragma once

#include "engine/graph/graph.h"

namespace traind {

// A copy of `x` through which no gradient passes, as with PyTorch's detach().
Value stop_gradient(Value x);

}  // namespace traind
