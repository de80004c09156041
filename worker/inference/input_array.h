#pragma once

#include "engine/data/npy_array.h"
#include "engine/data/transform.h"

namespace traind {

// By the ending of its name.
bool is_array(const std::string& name);

// For an input that is no array, and a job that can only take arrays.
[[noreturn]] void refuse_unprepared();

// An uploaded .npy file of one sample, or of several. Its channels are first, or else last.
class InputArray {
 public:
  // Refuses samples of another shape than the transform's. With `allows_rows`, they may lack its extents of 1.
  InputArray(const std::string& path, const Transform& transform, bool allows_rows);

  int64_t samples() const { return array_.shape().count() / (channels_ * pixels_); }
  // Whether it has no axis for the samples.
  bool is_single() const { return is_single_; }
  bool is_float() const { return array_.is_float(); }
  // With the channels last.
  void read(int64_t index, std::span<float> sample) const;

 private:
  NpyArray array_;
  int64_t channels_;
  int64_t pixels_;
  bool is_single_ = false;
  bool channels_last_ = false;
};

}  // namespace traind
