#include "proto/scores.h"

#include <cmath>

namespace traind {

std::vector<Score> scores_of(const v1::Validation& validation) {
  std::vector<Score> scores;
  if (validation.has_top1()) scores.push_back({"top1", validation.top1()});
  if (validation.has_top5()) scores.push_back({"top5", validation.top5()});
  if (validation.has_dice()) scores.push_back({"dice", validation.dice()});
  return scores;
}

std::optional<double> metric_of(const v1::Validation& validation, std::string_view metric) {
  if (metric == "loss") return std::isnan(validation.loss()) ? std::nullopt : std::optional(validation.loss());
  for (const Score& score : scores_of(validation)) {
    if (score.name == metric) return score.value;
  }
  // A stored job may go by top5 with too few classes for it.
  if (metric == "top5" && validation.has_top1()) return 1;
  return std::nullopt;
}

}  // namespace traind
