#include "engine/optim/loss_scale.h"

#include "engine/graph/boundary.h"
#include "engine/ops/elementwise.h"

namespace traind {

Value declare_loss_scale(Graph& graph, StateTable& state) {
  constexpr double kInitialScale = 65536;
  return state.declare(graph, {kLossScale, {}, StateRole::kOptimizer, {.scale = kInitialScale}});
}

void adapt_loss_scale(Value scale, Value all_finite, StateTable& state) {
  constexpr double kGrowthInterval = 2000;
  Graph& graph = scale.graph();
  const Value streak = state.declare(graph, {"loss_scale_streak", {}, StateRole::kOptimizer});
  const Value clean_steps = (streak + 1) * all_finite;
  const Value grows = equal(clean_steps, constant(graph, kGrowthInterval));
  assign(scale, scale * select(all_finite, grows + 1, constant(graph, 0.5)));
  assign(streak, select(grows, constant(graph, 0), clean_steps));
}

}  // namespace traind
