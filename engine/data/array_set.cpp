#include "engine/data/array_set.h"

#include <algorithm>
#include <ranges>

#include "base/error.h"
#include "engine/data/source.h"

namespace traind {
namespace {

// Checkpoints store a hash of each chunk, so its size must stay.
constexpr int64_t kChunkBytes = 1 << 20;
constexpr int64_t kMostHeldBytes = 64 << 20;

}  // namespace

void ArraySet::take_arrays(const Source& source, std::vector<const NpyArray*> arrays) {
  arrays_ = std::move(arrays);
  info_.samples = arrays_.front()->shape()[0];
  if (info_.samples > INT32_MAX) {
    refuse("{} has {} samples, and the limit is {}", arrays_.front()->name(), info_.samples, INT32_MAX);
  }
  info_.samples_per_chunk = std::max<int64_t>(kChunkBytes / bytes_of(1), 1);
  fingerprints().reset((info_.samples - 1) / info_.samples_per_chunk + 1);
  const uint64_t version = version_now();
  for (int64_t chunk = 0; chunk < fingerprints().size(); ++chunk) {
    fingerprints().set(chunk, {{bytes_of(samples_in(chunk)), version}});
  }
  if (!source.is_remote(arrays_.front()->file().path())) return;
  source_ = source.share();
  hold_small_arrays();
}

// A request for each label would cost as much as one for each input.
void ArraySet::hold_small_arrays() {
  for (const NpyArray* array : arrays_) {
    const int64_t bytes = array->file().size();
    if (bytes <= kMostHeldBytes) {
      held_.push_back(source_->prefetch(array->file().path(), 0, bytes));
      held_bytes_ += bytes;
    } else if (streamed_ == nullptr || bytes > streamed_->file().size()) {
      streamed_ = array;
    }
  }
}

StoredRange ArraySet::range_of(int64_t index) const {
  if (streamed_ == nullptr) return {};
  return {0, streamed_->offset_of(index * streamed_->per_row()), streamed_->bytes_of(streamed_->per_row())};
}

// The header says what the bytes mean, so it counts too.
uint64_t ArraySet::hash_chunk(int64_t chunk) const {
  uint64_t hash = 0;
  for (const NpyArray* array : arrays_) {
    hash = hash_of(array->file(), 0, array->offset_of(0), hash);
    hash = hash_of(array->file(), array->offset_of(chunk * info_.samples_per_chunk * array->per_row()),
                   array->bytes_of(samples_in(chunk) * array->per_row()), hash);
  }
  return hash;
}

void ArraySet::check(int64_t index) const {
  if (source_) return;  // Each request names the object's version.
  const int64_t chunk = index / info_.samples_per_chunk;
  check_unchanged(chunk, {bytes_of(samples_in(chunk)), version_now()});
}

int64_t ArraySet::bytes_of(int64_t samples) const {
  int64_t bytes = 0;
  for (const NpyArray* array : arrays_) bytes += array->bytes_of(samples * array->per_row());
  return bytes;
}

int64_t ArraySet::samples_in(int64_t chunk) const {
  return std::min(info_.samples_per_chunk, info_.samples - chunk * info_.samples_per_chunk);
}

uint64_t ArraySet::version_now() const {
  Stamp stamp = stamp_of(arrays_.front()->file());
  for (const NpyArray* array : arrays_ | std::views::drop(1)) stamp = combined(stamp, stamp_of(array->file()));
  return stamp.version;
}

}  // namespace traind
