#pragma once

#include "engine/graph/graph.h"

namespace traind {

enum class Curve { kConstant, kLinear, kCosine };

// The learning rate over a span of steps: a straight line from warmup_lr to lr, then the curve from lr to final_lr.
// As in PyTorch, each reaches its end value on the step after its last.
struct Schedule {
  Curve curve = Curve::kConstant;
  double lr = 0;
  double final_lr = 0;
  double warmup_lr = 0;
  int64_t first_step = 0;
  int64_t steps = 1;  // The length of the schedule, including the warm-up.
  int64_t warmup_steps = 0;
};

// `step` is a scalar that counts the steps done. So the rate is computed on the device, and changes no program.
Value learning_rate(const Schedule& schedule, Value step);

}  // namespace traind
