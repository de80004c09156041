#include "engine/data/label_values.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "engine/data/dataset.h"

namespace traind {
namespace {

// Labels that were scaled to fit an integer type come back a little off.
constexpr float kRoundingError = 0.05F;

bool has_gaps(const LabelValues& values) { return values.back() >= std::ssize(values); }

std::string listed(const LabelValues& values) {
  constexpr size_t kMostShown = 12;
  if (values.size() <= kMostShown) return fmt::to_string(fmt::join(values, ", "));
  return fmt::format("{}, ..., {}", fmt::join(std::span(values).first(kMostShown - 1), ", "), values.back());
}

int64_t class_with(int32_t value, const LabelValues& values, const std::string& file, std::string_view whose) {
  const auto found = std::ranges::lower_bound(values, value);
  if (found != values.end() && *found == value) return found - values.begin();
  if (!has_gaps(values))
    refuse("{} has the label {}, out of the range 0 to {} that {}", file, value, values.back(), whose);
  refuse("{} has the label {}, which is none of the {} that {}", file, value, listed(values), whose);
}

}  // namespace

void round_labels(std::span<float> labels, const std::string& file) {
  for (float& label : labels) {
    if (label == 0) continue;
    const float whole = std::isnan(label) ? 0 : std::rint(label);
    if (whole < 0 || whole > kMaxLabelValue) {
      refuse("{} has the label {:g}, out of the range 0 to {}", file, label, kMaxLabelValue);
    }
    if (std::abs(label - whole) > kRoundingError) {
      refuse("{} has the label {:g}, which is no whole number; resample labels with nearest neighbours", file, label);
    }
    label = whole;
  }
}

void labels_to_classes(std::span<float> labels, const LabelValues& values, const std::string& file) {
  round_labels(labels, file);
  for (float& label : labels) {
    if (label != 0) label = class_with(static_cast<int32_t>(label), values, file, kJobsLabels);
  }
}

void FoundLabels::add(std::span<float> labels, const std::string& file) {
  round_labels(labels, file);
  for (const float label : labels) {
    const auto value = static_cast<size_t>(label);
    if (found_[value]) continue;
    found_[value] = true;
    if (found_.count() <= kMaxVoxelClasses) continue;
    refuse("with {}, the labels have over {} values, which is the limit; resample labels with nearest neighbours", file,
           kMaxVoxelClasses);
  }
}

LabelValues FoundLabels::values() const {
  LabelValues values;
  for (size_t value = 0, count = found_.count(); values.size() < count; ++value) {
    if (found_[value]) values.push_back(static_cast<int32_t>(value));
  }
  return values;
}

LabelValues choose_label_values(const LabelValues& found, int64_t classes, const std::string& set) {
  if (classes > found.back() || found.size() == 1) {
    LabelValues numbers(std::clamp<int64_t>(classes, 2, kMaxVoxelClasses));
    std::iota(numbers.begin(), numbers.end(), 0);
    return numbers;
  }
  if (has_gaps(found) && classes > 1 && classes != std::ssize(found)) {
    refuse(
        "the labels of {} are {}, and the model has {} classes, so it is not clear which is which; give each "
        "class's value in data.labels or data.label_values, or use a model of {} classes",
        set, listed(found), classes, found.size());
  }
  return found;
}

void require_known(const LabelValues& found, const LabelValues& values, const std::string& file,
                   std::string_view whose) {
  for (const int32_t value : found) class_with(value, values, file, whose);
}

void encode_labels(std::span<const float> classes, const LabelValues& values, std::vector<std::byte>& to) {
  const auto encode = [&]<typename Stored>(Stored /*type*/) {
    to.resize(classes.size() * sizeof(Stored));
    std::ranges::transform(classes, reinterpret_cast<Stored*>(to.data()), [&](float value) {
      const auto index = static_cast<int32_t>(value);
      return static_cast<Stored>(values.empty() ? index : values[index]);
    });
  };
  needs_two_bytes(values) ? encode(uint16_t{}) : encode(uint8_t{});
}

}  // namespace traind
