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

 protected:
  // Numbers the samples. The arrays must all have as many rows, and live as long as this.
  void take_arrays(std::vector<const NpyArray*> arrays);
  // To be called with each read of a sample, as Dataset::check_unchanged.
  void check(int64_t index) const;

 private:
  int64_t bytes_of(int64_t samples) const;
  int64_t samples_in(int64_t chunk) const;
  uint64_t version_now() const;

  std::vector<const NpyArray*> arrays_;
};

}  // namespace traind
