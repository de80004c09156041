#pragma once

// .npy files that feed a graph's inputs by name.

#include "engine/data/format.h"
#include "engine/data/npy_array.h"

namespace traind {

// The array of one input, with the samples first. Thread-safe.
class NamedArray {
 public:
  // `input` is one of ScanRequest::inputs. Refuses an array whose type or shape does not fit it. With `may_be_single`,
  // the array may also be one sample without an axis for the samples.
  NamedArray(const Field& input, File file, bool may_be_single = false);

  const NpyArray& array() const { return array_; }
  int64_t samples() const { return array_.shape().count() / field_.type.shape.count(); }
  // One sample's, under the input's input_field().
  const Field& field() const { return field_; }

  // Fills that field. Refuses a number that the input's type cannot hold.
  void read(int64_t index, const Sample& sample) const;
  // Refuses any such number in the array.
  void check_integers() const;

 private:
  template <typename Take>
  void read_integers(int64_t first, int64_t count, const Take& take) const;

  NpyArray array_;
  std::string input_;
  Field field_;
};

// Refuses arrays that differ in their number of samples.
void check_same_samples(std::span<const NamedArray> arrays);

// A folder that has NAME.npy for each of the request's inputs, and y.npy if it needs targets.
std::shared_ptr<const Dataset> scan_named_arrays(const ScanRequest& request);

}  // namespace traind
