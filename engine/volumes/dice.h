#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace traind {

// A set's Dice score: each foreground class's mean over the samples, and then the mean over those classes that the
// set's labels have.
class MeanDice {
 public:
  // `classes` includes the background.
  explicit MeanDice(int64_t classes = 0) : sums_(classes * kSums) {}

  // For a class that a sample's labels or its prediction have. One that neither has does not score.
  void add(int64_t index, double dice, bool is_labelled) {
    double* sums = &sums_[index * kSums];
    sums[kDice] += dice;
    sums[kScored] += 1;
    sums[kLabelled] += is_labelled ? 1 : 0;
  }

  // Adding these up over parts of a set gives the whole set's.
  std::span<double> sums() { return sums_; }

  // Whether the labels of any of the set's samples, which are this many, lack a foreground class.
  bool has_absent_classes(double samples) const {
    for (size_t first = kSums; first < sums_.size(); first += kSums) {
      if (sums_[first + kLabelled] < samples) return true;
    }
    return false;
  }

  // Unset if no label is foreground.
  std::optional<double> mean() const {
    double total = 0;
    int classes = 0;
    for (size_t first = kSums; first < sums_.size(); first += kSums) {
      if (sums_[first + kLabelled] == 0) continue;
      total += sums_[first + kDice] / sums_[first + kScored];
      ++classes;
    }
    return classes > 0 ? std::optional(total / classes) : std::nullopt;
  }

 private:
  static constexpr int64_t kDice = 0;
  static constexpr int64_t kScored = 1;
  static constexpr int64_t kLabelled = 2;
  static constexpr int64_t kSums = 3;

  std::vector<double> sums_;
};

}  // namespace traind
