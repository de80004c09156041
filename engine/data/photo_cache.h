#pragma once

#include <atomic>
#include <optional>
#include <vector>

#include "base/cache_hold.h"
#include "engine/data/cache_slot.h"
#include "engine/data/cache_status.h"
#include "engine/data/photo_set.h"

namespace traind {

// The decoded copy of the photos that one loader reads: a file in the cache, with a fixed slot for each photo,
// which fills as they are first read. Under a centre crop a slot has the resized photo. Under a random crop it has the
// whole photo, at each scale that the decoder is commonly asked for, and so it has for boxes, at one scale.
// Thread-safe.
class PhotoCache {
 public:
  // Opens the copy, or makes room for it. If it cannot, there are no slots, and the status says why. `photos` is the
  // data set of `samples`.
  PhotoCache(const PhotoSet& photos, Subset samples, Transform transform, const DataCache& cache);

  const PhotoSet& photos() const { return photos_; }

  // For a photo that now has this header and this hash, and is decoded at this scale. A centre crop ignores the scale.
  std::optional<CacheSlot> slot(int64_t index, const Image::Header& header, int shrink, uint64_t hash) const;

  // Asked before each slot is written. Once the disk is nearly full or a write has failed, it stays false.
  bool may_write();
  void note_failed_write() { state_ = CacheStatus::kDiskFull; }
  void count_read(bool is_hit);

  CacheStatus status() const { return {state_, bytes_, hits_, misses_, beside_bytes_}; }

 private:
  // The photos that have slots, in their order.
  int64_t count() const { return has_whole_set_ ? photos_.info().samples : samples_.size(); }
  int64_t index_at(int64_t position) const { return has_whole_set_ ? position : samples_[position]; }

  int64_t slot_bytes(const PhotoTraits& traits, int shrink) const;
  // That of a photo's slots for all scales that are larger than this one.
  int64_t bytes_before(const PhotoTraits& traits, int shrink) const;
  int64_t photo_bytes(int64_t position) const;
  // Fills the offsets, and gives a hash of the layout.
  uint64_t lay_out();
  CacheStatus::State open(uint64_t layout);

  const PhotoSet& photos_;
  const Subset samples_;
  // So that jobs that split a set in different ways share the copy that they train on.
  const bool has_whole_set_;
  const Transform transform_;
  // Of what decides a slot's pixels beside the photo.
  const uint64_t settings_;
  // Where every `stride_`th photo starts, so that the memory for them is bounded.
  std::vector<int64_t> offsets_;
  int64_t stride_ = 1;
  int64_t bytes_ = 0;
  // Of the objects that the photos are read from, if they lie in a bucket.
  int64_t beside_bytes_ = 0;

  CacheHold hold_;
  File file_;
  std::atomic<CacheStatus::State> state_ = CacheStatus::kOff;
  std::atomic<int64_t> hits_ = 0;
  std::atomic<int64_t> misses_ = 0;
};

}  // namespace traind
