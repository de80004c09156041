#include "worker/checkpoint/head.h"

#include <algorithm>
#include <functional>
#include <unordered_map>

namespace traind {

RowSources match_classes(const std::vector<std::string>& stored, const std::vector<std::string>& wanted) {
  std::unordered_map<std::string_view, size_t> rows;
  for (size_t row = 0; row < stored.size(); ++row) rows.emplace(stored[row], row);
  RowSources sources;
  for (const std::string& name : wanted) {
    const auto found = rows.find(name);
    sources.push_back(found == rows.end() ? std::nullopt : std::optional(found->second));
  }
  return sources;
}

void take_rows(std::span<float> head, const RowSources& sources, std::span<const float> stored, size_t stored_rows,
               bool compete) {
  const size_t width = stored.size() / stored_rows;
  std::vector<float> mean(width);
  for (size_t index = 0; index < stored.size(); ++index) mean[index % width] += stored[index] / stored_rows;
  for (const std::optional<size_t>& source : sources) {
    const std::span row = head.first(width);
    head = head.subspan(width);
    if (source) {
      std::ranges::copy(stored.subspan(*source * width, width), row.begin());
    } else if (compete) {
      std::ranges::transform(row, mean, row.begin(), std::plus());
    }
  }
}

void fold_scale(std::span<float> head, bool is_bias, const TargetScale& scale) {
  const size_t width = head.size() / scale.mean.size();
  for (size_t index = 0; index < head.size(); ++index) {
    const size_t row = index / width;
    head[index] = static_cast<float>(double{head[index]} * scale.std[row] + (is_bias ? scale.mean[row] : 0));
  }
}

void unfold_scale(std::span<float> head, bool is_bias, const TargetScale& scale, const RowSources* sources) {
  const size_t width = head.size() / scale.mean.size();
  for (size_t index = 0; index < head.size(); ++index) {
    const size_t row = index / width;
    if (sources != nullptr && (sources->empty() || !(*sources)[row])) continue;
    head[index] = static_cast<float>((double{head[index]} - (is_bias ? scale.mean[row] : 0)) / scale.std[row]);
  }
}

}  // namespace traind
