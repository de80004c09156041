#pragma once

#include <vector>

#include "engine/data/dataset.h"
#include "engine/data/npy_array.h"

namespace traind {

// Samples that are the rows of some .npy files, which it fingerprints in chunks.
class ArraySet : public Dataset {
 public:
  int64_t reader_bytes(const Transform& /*transform*/, int /*readers*/) const final { return 0; }
  uint64_t hash_chunk(int64_t chunk) const final;
  int64_t bytes() const final { return held_bytes_; }

  // Of remote arrays, the small ones are held in memory, and the largest of the others is fetched ahead.
  const Source* source() const final { return streamed_ != nullptr ? source_.get() : nullptr; }
  StoredRange range_of(int64_t index) const final;
  std::filesystem::path path_of_file(int64_t /*file*/) const final { return streamed_->file().path(); }

 protected:
  // Numbers the samples. The arrays must all have as many rows, and live as long as this.
  void take_arrays(const Source& source, std::vector<const NpyArray*> arrays);
  // To be called with each read of a sample, as Dataset::check_unchanged.
  void check(int64_t index) const;

 private:
  void hold_small_arrays();
  int64_t bytes_of(int64_t samples) const;
  int64_t samples_in(int64_t chunk) const;
  uint64_t version_now() const;

  std::vector<const NpyArray*> arrays_;
  // Null if the arrays are local.
  std::shared_ptr<const Source> source_;
  const NpyArray* streamed_ = nullptr;
  std::vector<std::shared_ptr<const void>> held_;
  int64_t held_bytes_ = 0;
};

}  // namespace traind
