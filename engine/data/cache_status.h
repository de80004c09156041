#pragma once

#include <cstdint>

namespace traind {

// What has become of a loader's decoded copy of its photos.
struct CacheStatus {
  enum State {
    kOff,  // The samples are no photos, or the loader has no cache.
    kInUse,
    kOverLimit,    // It is larger than the limit, with `object_bytes`.
    kCrowdedOut,   // Running jobs hold too much of the limit.
    kDiskFull,     // What it has so far is read, and no more is added.
    kUnavailable,  // Its file cannot be made, or was removed.
  };

  State state = kOff;
  // What the whole copy takes.
  int64_t bytes = 0;
  // The photos that came from the copy, and those that were decoded.
  int64_t hits = 0;
  int64_t misses = 0;
  // What the copies of a remote set's objects take, beside which it must fit.
  int64_t object_bytes = 0;
};

}  // namespace traind
