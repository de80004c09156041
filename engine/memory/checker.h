#pragma once

#include "engine/memory/plan.h"

namespace traind {

// Replays the plan on a model of the arena, trusting nothing that lifetimes or placement worked out. It proves that:
//
//   - each view lies in its buffer, and each buffer in the arena, aligned;
//   - each byte that a launch reads, or that is output, was written, and no other buffer has been there since;
//   - a launch writes no byte twice, and none that it reads, but for a fused kernel's output that is its input's view;
//   - nothing touches a slot.
//
// The checker tracks buffers and not values, so it cannot tell that a launch overwrote its own buffer too early. Takes
// O(n log n) for n views. Throws kInternal, naming the launch and the buffers.
void check_plan(const ProgramPlan& plan);

}  // namespace traind
