#pragma once

// Masks hold whatever values their makers chose, such as 0 and 255, and a model's classes count from 0.

#include <algorithm>
#include <bitset>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace traind {

inline constexpr int32_t kMaxLabelValue = 65535;
inline constexpr std::string_view kJobsLabels = "the job's data.label_values has";

// The value that each class has in masks. They rise from the background's 0.
using LabelValues = std::vector<int32_t>;

// Rounds labels that were saved as floats, and makes NaN background. Refuses any that is then no mask's value.
void round_labels(std::span<float> labels, const std::string& file);

// Replaces each label by its class. Refuses one that is not among `values`.
void labels_to_classes(std::span<float> labels, const LabelValues& values, const std::string& file);

// The values that occur in some masks. The background's always counts.
class FoundLabels {
 public:
  // Refuses as round_labels does, and more values than there can be classes.
  void add(std::span<float> labels, const std::string& file);
  LabelValues values() const;

 private:
  std::bitset<kMaxLabelValue + 1> found_ = 1;
};

// The classes of a set whose masks hold `found`, for a model of this many, or of as many as it takes if `classes` is 0.
// Where the model has a class for every number up to the largest value, each value is its class's number.
LabelValues choose_label_values(const LabelValues& found, int64_t classes, const std::string& set);

// Refuses the first of `found` that `values` lacks. `whose` says where those come from.
void require_known(const LabelValues& found, const LabelValues& values, const std::string& file,
                   std::string_view whose = kJobsLabels);

// Whether masks of these values need two bytes a voxel, and not one.
inline bool needs_two_bytes(const LabelValues& values) {
  return !values.empty() && std::ranges::max(values) > UINT8_MAX;
}

// The bytes that a mask has for these classes, in the machine's order. Without `values`, each is its class's number.
void encode_labels(std::span<const float> classes, const LabelValues& values, std::vector<std::byte>& to);

}  // namespace traind
