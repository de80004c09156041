#pragma once

#include <cstdint>
#include <filesystem>
#include <span>

namespace traind {

// One model's part in the weighted mean of several models' outputs for one input. The models run one after another,
// each in any process, and the sums wait in a file at 4 bytes a value.
class RunningMean {
 public:
  // Of the models before this one, of this one, and of all.
  struct Weights {
    int64_t earlier = 0;
    int64_t own = 1;
    int64_t total = 1;

    bool is_first() const { return earlier == 0; }
    bool is_last() const { return earlier + own == total; }
    bool is_alone() const { return own == total; }
  };

  // The most that add() holds.
  static constexpr int64_t kBytes = 64 << 10;

  // For `count` values. Refuses sums of another number, and fails if the disk has no room for them. A model that is
  // alone needs no file.
  RunningMean(std::filesystem::path file, const Weights& weights, int64_t count);

  // Takes this model's next outputs. The last model's become the mean.
  void add(std::span<float> values);

 private:
  std::filesystem::path path_;
  Weights weights_;
  int64_t count_;
  int64_t next_ = 0;
};

}  // namespace traind
