#include "engine/tasks/loss.h"

#include "engine/ops/loss.h"
#include "engine/ops/reduction.h"
#include "engine/ops/view.h"

namespace traind {

Value mean_per_sample(Value rows) {
  const int64_t samples = rows.shape()[0];
  return mean(reshape(rows, {samples, rows.shape().count() / samples}), {samples, 1});
}

LossDef cross_entropy_loss() {
  return {
      "cross_entropy", {"label_smoothing"}, [](Value logits, Value labels, const LossOptions& options, StateTable&) {
        return Loss{mean_per_sample(cross_entropy(logits, labels, options.label_smoothing))};
      }};
}

}  // namespace traind
