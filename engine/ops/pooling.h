#pragma once

#include "engine/graph/graph.h"
#include "engine/ops/window.h"

namespace traind {

inline constexpr int64_t kMostPoolTaps = 256;

// Attributes: Window. The winning tap is kept as a byte, so the gradient needs neither x nor y.
extern const OpDef kMaxPool;          // x -> y, taps
extern const OpDef kMaxPoolGradient;  // dy, taps -> dx

extern const OpDef kAveragePool;          // x -> y
extern const OpDef kAveragePoolGradient;  // dy -> dx

struct PoolOptions {
  PerAxis kernel;
  PerAxis stride = kernel;
  PerAxis padding = 0;
};

// As in PyTorch, the first of equal values wins, and so does a NaN.
Value max_pool(Value x, const PoolOptions& options);

// As in PyTorch, padding counts as zeros.
Value average_pool(Value x, const PoolOptions& options);

// N,...,C to N,C.
Value global_average_pool(Value x);
Value global_max_pool(Value x);

}  // namespace traind
