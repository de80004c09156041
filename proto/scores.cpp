#include "proto/scores.h"

#include <algorithm>
#include <cmath>

namespace traind {

void set_scores(v1::Validation& validation, const std::map<std::string, double>& scores) {
  validation.mutable_scores()->insert(scores.begin(), scores.end());
  if (scores.contains("top1")) validation.set_top1(scores.at("top1"));
  if (scores.contains("top5")) validation.set_top5(scores.at("top5"));
  if (scores.contains("dice")) validation.set_dice(scores.at("dice"));
}

std::vector<Score> scores_of(const v1::Validation& validation, std::string_view first) {
  std::vector<Score> scores;
  for (const auto& [name, value] : validation.scores()) {
    if (name != "loss") scores.push_back({name, value});
  }
  std::ranges::sort(scores, {}, [&](const Score& score) { return std::pair(score.name != first, score.name); });
  return scores;
}

std::optional<double> metric_of(const v1::Validation& validation, std::string_view metric) {
  if (metric == "loss") return std::isnan(validation.loss()) ? std::nullopt : std::optional(validation.loss());
  if (const auto found = validation.scores().find(std::string(metric)); found != validation.scores().end()) {
    return found->second;
  }
  // A stored job may go by top5 with too few classes for it.
  if (metric == "top5" && validation.has_top1()) return 1;
  return std::nullopt;
}

}  // namespace traind
