#include "engine/optim/loss_scale.h"

#include "engine/graph/boundary.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/reduction.h"
#include "engine/passes/autodiff.h"

namespace traind {

ScaledGradients differentiate_scaled(Value loss, const Values& leaves, StateTable& state) {
  constexpr double kInitialScale = 65536;
  constexpr double kGrowthInterval = 2000;
  Graph& graph = loss.graph();
  const Value scale = state.declare(graph, {kLossScale, {}, StateRole::kOptimizer, {.scale = kInitialScale}});
  const Value streak = state.declare(graph, {"loss_scale_streak", {}, StateRole::kOptimizer});

  // Zero times a gradient sums to zero if all of it is finite, and to NaN if not. Each is probed while it is in cache.
  Values probes;
  Values gradients =
      differentiate(loss * scale, leaves, [&](size_t, Value gradient) { probes.push_back(sum(gradient * 0, {})); });

  graph.set_label(kLossScale);
  const Value zero = constant(graph, 0);
  Value total = zero;
  for (const Value probe : probes) total = total + probe;
  const Value all_finite = equal(total, zero);
  const Value inverse_scale = 1.0 / scale;

  const Value clean_steps = (streak + 1) * all_finite;
  const Value grows = equal(clean_steps, constant(graph, kGrowthInterval));
  assign(scale, scale * select(all_finite, grows + 1, constant(graph, 0.5)));
  assign(streak, select(grows, zero, clean_steps));
  return {std::move(gradients), inverse_scale, all_finite};
}

}  // namespace traind
