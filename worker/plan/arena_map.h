#pragma once

#include "engine/memory/plan.h"
#include "worker/plan/svg.h"

namespace traind::plot {

// What draw_arena_map takes beside its box, for axes and legends.
constexpr double kArenaMapAbove = 24;
constexpr double kArenaMapBelow = 74;

// Draws each buffer as a rectangle: across, the launches for which it lives; upwards, its addresses in an arena of
// `arena_bytes`. Those that would be too thin to see are left out.
void draw_arena_map(const ProgramPlan& plan, int64_t arena_bytes, const Frame& box, Svg& svg);

}  // namespace traind::plot
