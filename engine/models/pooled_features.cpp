#include "engine/models/pooled_features.h"

#include "engine/nn/dropout.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/pooling.h"
#include "engine/ops/view.h"

namespace traind {

std::vector<std::string> convolutional_pools() { return {"avg", "max", "avgmax", "catavgmax"}; }

Value global_pool(Value x, const std::string& kind) {
  x.graph().set_label("global_pool");
  if (kind == "max") return global_max_pool(x);
  const Value average = global_average_pool(x);
  if (kind == "avg") return average;
  const Value peak = global_max_pool(x);
  return kind == "avgmax" ? (average + peak) * 0.5 : concat({average, peak}, 1);
}

Value pooled_features(const Scope& root, Value x, const ModelOptions& options) {
  return dropout(root / "head_drop", global_pool(x, options.global_pool), options.drop_rate);
}

}  // namespace traind
