#pragma once

#include "worker/plan/planner.h"

namespace traind {

// The plan as an SVG document of at most 2 MiB: the buffers of one phase's step, and what each phase holds beside them.
// `phase` counts from 1, and 0 is the one that takes the most memory. The rest is what plan_recipe took and gave.
std::string draw_plan(const Recipe& recipe, const v1::Plan& plan, int phase, const Machine& machine, StateTable& table);

}  // namespace traind
