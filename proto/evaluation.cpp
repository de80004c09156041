#include "proto/evaluation.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

namespace traind {

std::string format_score(double value) {
  const bool is_plain = value == 0 || (std::abs(value) >= 1e-3 && std::abs(value) < 1e6);
  return is_plain ? fmt::format("{:.4f}", value) : fmt::format("{:.3e}", value);
}

std::vector<std::string> class_score_names(const v1::Validation& validation) {
  std::set<std::string> names;
  for (const v1::ClassScores& one : validation.classes()) {
    for (const auto& [name, value] : one.scores()) names.insert(name);
  }
  return {names.begin(), names.end()};
}

std::vector<const v1::ClassScores*> classes_by(const v1::Validation& validation, const std::string& score) {
  std::vector<const v1::ClassScores*> classes;
  for (const v1::ClassScores& one : validation.classes()) {
    if (one.scores().contains(score) && !std::isnan(one.scores().at(score))) classes.push_back(&one);
  }
  std::ranges::stable_sort(classes, {}, [&](const v1::ClassScores* one) { return one->scores().at(score); });
  return classes;
}

std::optional<ConfusionMatrix> confusion_matrix(const v1::Validation& validation, size_t most_classes) {
  std::set<std::string_view> occurring;
  for (const v1::ConfusionCell& cell : validation.confusion()) {
    occurring.insert(cell.label());
    occurring.insert(cell.predicted());
  }
  if (occurring.empty() || occurring.size() > most_classes || validation.omitted_cells() > 0) return std::nullopt;

  ConfusionMatrix matrix;
  std::vector<std::string_view>& names = matrix.names;
  for (const v1::ClassScores& one : validation.classes()) {
    if (occurring.erase(one.name()) > 0) names.emplace_back(one.name());
  }
  names.insert(names.end(), occurring.begin(), occurring.end());  // These are among the omitted classes.
  matrix.counts.assign(names.size(), std::vector<int64_t>(names.size()));
  const auto place = [&](std::string_view name) { return std::ranges::find(names, name) - names.begin(); };
  for (const v1::ConfusionCell& cell : validation.confusion()) {
    matrix.counts[place(cell.label())][place(cell.predicted())] += cell.count();
  }
  return matrix;
}

std::vector<const v1::ConfusionCell*> most_confused(const v1::Validation& validation, size_t count) {
  std::vector<const v1::ConfusionCell*> cells;
  for (const v1::ConfusionCell& cell : validation.confusion()) {
    if (cells.size() < count && cell.label() != cell.predicted()) cells.push_back(&cell);
  }
  return cells;
}

}  // namespace traind
