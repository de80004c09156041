#include "worker/train/stopping.h"

#include <fmt/core.h>

#include <algorithm>

#include "proto/scores.h"

namespace traind {
namespace {

bool is_better(const v1::ValidationSpec& spec, double value, double other) {
  return merit_of(value, spec) > merit_of(other, spec);
}

}  // namespace

bool validates_after(const v1::ValidationSpec& spec, int64_t epoch) {
  return epoch >= spec.skip_until_epoch() && epoch % spec.every_epochs() == 0;
}

bool track_best(const v1::ValidationSpec& spec, const v1::Validation& result, internal::Cursor& cursor) {
  const std::optional<double> value = metric_of(result, spec.metric());
  if (!value) return false;
  const std::optional<double> before = cursor.has_best() ? metric_of(cursor.best(), spec.metric()) : std::nullopt;
  const bool best = !before || is_better(spec, *value, *before);
  if (best) {
    *cursor.mutable_best() = result;
    cursor.mutable_best()->clear_classes();
  }
  cursor.set_validations_since_best(best ? 0 : cursor.validations_since_best() + 1);
  return best;
}

void forget_inflated_best(const v1::ValidationSpec& spec, const v1::Validation& result, internal::Cursor& cursor) {
  // Such a checkpoint has every score, whether it applies or not.
  if (spec.metric() != "dice" || !cursor.best().has_top1()) return;
  const auto is_absent_somewhere = [&](const v1::ClassScores& one) { return one.samples() < result.samples(); };
  if (std::ranges::any_of(result.classes(), is_absent_somewhere)) cursor.clear_best();
}

std::optional<std::string> reason_to_stop(const v1::ValidationSpec& spec, const internal::Cursor& cursor) {
  if (!cursor.has_best()) return std::nullopt;
  const double best = metric_of(cursor.best(), spec.metric()).value();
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
