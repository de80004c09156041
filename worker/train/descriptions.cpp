#include "worker/train/descriptions.h"

#include <fmt/format.h>

#include "proto/scores.h"

namespace traind {

std::string describe_batch(const Phase& phase, const v1::PhasePlan& plan) {
  std::string text = plan.shape().empty() ? "" : fmt::format("size {}, ", fmt::join(plan.shape(), " x "));
  text += fmt::format("batch {}", phase.batch());
  if (const int ranks = phase.train_step.ranks; ranks > 1)
    text += fmt::format(" as {} on each of {} ranks", phase.share(), ranks);
  if (phase.micro_batch() < phase.share()) text += fmt::format(" in micro-batches of {}", phase.micro_batch());
  return text;
}

std::string describe_scores(const v1::Validation& validation, std::string_view first) {
  std::string text;
  for (const Score& score : scores_of(validation, first)) text += fmt::format(", {} {:.4f}", score.name, score.value);
  return text;
}

}  // namespace traind
