#include "engine/optim/schedule.h"

#include <numbers>

#include "engine/ops/elementwise.h"

namespace traind {
namespace {

Value after_warmup(const Schedule& schedule, Value step) {
  if (schedule.curve == Curve::kConstant) return constant_like(step, schedule.lr);
  const auto length = static_cast<double>(std::max<int64_t>(schedule.steps - schedule.warmup_steps, 1));
  Value height = (static_cast<double>(schedule.steps) - step) / length;
  if (schedule.curve == Curve::kCosine) {
    // Equal to (1 + cos(pi * progress)) / 2, which would lose all its digits in fp32 near the end.
    const Value sine = sin(height * (std::numbers::pi / 2));
    height = sine * sine;
  }
  return height * (schedule.lr - schedule.final_lr) + schedule.final_lr;
}

}  // namespace

Value learning_rate(const Schedule& schedule, Value step) {
  step = cast(step, DType::kF32) - static_cast<double>(schedule.first_step);
  const Value rate = after_warmup(schedule, step);
  if (schedule.warmup_steps == 0) return rate;
  const auto warmup_steps = static_cast<double>(schedule.warmup_steps);
  const Value rising = step * ((schedule.lr - schedule.warmup_lr) / warmup_steps) + schedule.warmup_lr;
  return select(greater(constant_like(step, warmup_steps), step), rising, rate);
}

}  // namespace traind
