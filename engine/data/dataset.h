#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/data/transform.h"
#include "engine/tensor/type.h"

namespace traind {

inline constexpr int64_t kMaxClasses = 1'000'000;

struct SkippedFile {
  std::string path;
  std::string reason;
};

// What opening a data set found.
struct DatasetInfo {
  int64_t samples = 0;
  // One sample, H,W,C. Photos come in any size, and give 0 for H and W.
  TensorType input;
  // One sample's: i32[] for a label, f32[K] for float targets.
  TensorType target{DType::kI32, {}};
  // One more than the largest label, or K.
  int64_t outputs = 0;
  // Empty where labels are only numbers.
  std::vector<std::string> classes;
  // Of all pixels, where white is 1, for a format that is cheap to measure.
  double mean = 0;
  double deviation = 0;
  // Left out of `samples`.
  std::vector<SkippedFile> skipped;
  std::vector<std::string> warnings;
};

// Holds one thread's buffers. Must not outlive its data set.
class SampleReader {
 public:
  virtual ~SampleReader() = default;
  // The result depends on `index` and `random` alone. If the sample's file is damaged, returns it and leaves the
  // buffers in any state. Other failures throw.
  virtual std::optional<SkippedFile> read(int64_t index, Random& random, std::span<std::byte> input,
                                          std::span<std::byte> target) = 0;
};

// Numbered samples. Thread-safe.
class Dataset {
 public:
  virtual ~Dataset() = default;

  const DatasetInfo& info() const { return info_; }
  virtual std::unique_ptr<SampleReader> reader(const Transform& transform) const = 0;

  // The memory that it holds, and the most that this many readers add.
  virtual int64_t bytes() const { return 0; }
  virtual int64_t reader_bytes(const Transform& transform, int readers) const = 0;

 protected:
  DatasetInfo info_;
};

// All or part of a data set, in its order. Copies share their memory.
class Subset {
 public:
  explicit Subset(std::shared_ptr<const Dataset> dataset) : dataset_(std::move(dataset)) {}

  struct Split;
  // Holds out the nearest whole number of samples to `fraction`, and at least one.
  static Split split(const std::shared_ptr<const Dataset>& dataset, double fraction, uint64_t seed);

  const Dataset& dataset() const { return *dataset_; }
  int64_t size() const { return indices_ ? std::ssize(*indices_) : dataset_->info().samples; }
  // The sample's index in the data set.
  int64_t operator[](int64_t position) const { return indices_ ? (*indices_)[position] : position; }
  int64_t index_bytes() const { return indices_ ? size() * int64_t{sizeof(int32_t)} : 0; }

 private:
  Subset(std::shared_ptr<const Dataset> dataset, std::vector<int32_t> indices);

  std::shared_ptr<const Dataset> dataset_;
  std::shared_ptr<const std::vector<int32_t>> indices_;
};

struct Subset::Split {
  Subset kept;
  Subset held_out;
};

void store_label(int32_t label, std::span<std::byte> target);

// The buffers that a loader hands to readers are aligned for any element type.
template <typename T>
std::span<T> view_as(std::span<std::byte> bytes) {
  return {reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
}

}  // namespace traind
