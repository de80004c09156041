#pragma once

#include <span>

#include "engine/data/format.h"
#include "engine/data/npy_array.h"

namespace traind {

// A set's y.npy: a class for each sample, a mask, a row of 0 and 1 for several labels, or a row of values to regress.
// Thread-safe.
class NpyTargets {
 public:
  // Scans the array, and settles what it means. `input` is one sample of x.npy, [D,]H,W,C.
  NpyTargets(File file, const ScanRequest& request, int64_t samples, const Shape& input);

  // Fills in the schema, the outputs and the classes.
  void describe(const TensorType& image, DatasetInfo& info) const;

  const NpyArray& array() const { return array_; }
  // The values that belong to one sample.
  int64_t per_sample() const { return per_sample_; }

  // 0 where a sample does not have one class.
  int32_t class_of(int64_t index) const;
  // Fills the target field that `describe` gives.
  void read(int64_t index, const Sample& sample) const;

 private:
  enum class Kind { kClass, kOneHot, kMask, kTags, kValues };

  Kind kind_of_column(const ScanRequest& request) const;
  Kind kind_of_rows(const ScanRequest& request) const;
  void check_tags() const;
  void scan_masks(const ScanRequest& request);
  void count_classes();
  int32_t checked_class(float label, int64_t index) const;
  template <typename Visit>
  bool all_runs(int64_t first, int64_t count, const Visit& visit) const;

  NpyArray array_;
  int64_t per_sample_ = 0;
  Kind kind_ = Kind::kValues;
  int64_t classes_ = kMaxClasses;
  LabelValues label_values_;
};

}  // namespace traind
