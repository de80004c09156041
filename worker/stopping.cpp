#include "worker/stopping.h"

#include <fmt/core.h>

namespace traind {
namespace {

double metric_of(const v1::ValidationSpec& spec, const v1::Validation& result) {
  if (spec.metric() == "loss") return result.loss();
  if (spec.metric() == "dice") return result.dice();
  return spec.metric() == "top5" ? result.top5() : result.top1();
}

bool is_better(const v1::ValidationSpec& spec, double value, double other) {
  return spec.metric() == "loss" ? value < other : value > other;
}

}  // namespace

bool validates_after(const v1::ValidationSpec& spec, int64_t epoch) {
  return epoch >= spec.skip_until_epoch() && epoch % spec.every_epochs() == 0;
}

bool track_best(const v1::ValidationSpec& spec, const v1::Validation& result, internal::Cursor& cursor) {
  const bool best = !cursor.has_best() || is_better(spec, metric_of(spec, result), metric_of(spec, cursor.best()));
  if (best) *cursor.mutable_best() = result;
  cursor.set_validations_since_best(best ? 0 : cursor.validations_since_best() + 1);
  return best;
}

std::optional<std::string> reason_to_stop(const v1::ValidationSpec& spec, const internal::Cursor& cursor) {
  if (!cursor.has_best()) return std::nullopt;
  const double best = metric_of(spec, cursor.best());
  if (spec.has_target() && !is_better(spec, spec.target(), best)) {
    return fmt::format("{} reached {:.4g}, and the target is {}", spec.metric(), best, spec.target());
  }
  if (spec.has_patience() && cursor.validations_since_best() >= spec.patience()) {
    return fmt::format("the patience is spent: {} has not improved on {:.4g}, at step {}, in {} validations",
                       spec.metric(), best, cursor.best().step(), spec.patience());
  }
  return std::nullopt;
}

}  // namespace traind
