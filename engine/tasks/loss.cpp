#include "engine/tasks/loss.h"

#include "engine/ops/elementwise.h"
#include "engine/ops/loss.h"
#include "engine/ops/reduction.h"
#include "engine/ops/view.h"

namespace traind {

Value mean_per_sample(Value rows) {
  const int64_t samples = rows.shape()[0];
  return mean(reshape(rows, {samples, rows.shape().count() / samples}), {samples, 1});
}

Value constant_row(Graph& graph, StateTable& state, const std::string& name, const std::vector<float>& values) {
  // No module's tensor has a colon and a space in its name.
  return state.declare(graph, {.name = "job: " + name,
                               .shape = {std::ssize(values)},
                               .role = StateRole::kConstant,
                               .contents = [values] { return values; }});
}

Value class_weights(Graph& graph, const LossOptions& options, StateTable& state) {
  return options.class_weights.empty() ? Value() : constant_row(graph, state, "class_weights", options.class_weights);
}

Loss weighted_by_label(Value rows, Value logits, Value targets, Value weights) {
  Loss loss{mean_per_sample(rows)};
  if (weights && targets.type() != logits.type())
    loss.weight = mean_per_sample(label_weights(logits, targets, weights));
  return loss;
}

LossDef cross_entropy_loss() {
  const auto build = [](Value logits, Value targets, const LossOptions& options, StateTable& state) {
    const Value weights = class_weights(logits.graph(), options, state);
    const Value rows = cross_entropy(logits, targets, options.label_smoothing, weights);
    if (!options.has_ignored) return weighted_by_label(rows, logits, targets, weights);
    const Value counted = counted_rows(logits, targets);
    return Loss{mean_per_sample(rows * counted),
                mean_per_sample(weights ? label_weights(logits, targets, weights) : counted)};
  };
  return {"cross_entropy", {"label_smoothing", "class_weights"}, build};
}

}  // namespace traind
