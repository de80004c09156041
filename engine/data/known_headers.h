#pragma once

#include <mutex>

#include "base/cache_hold.h"
#include "engine/data/fingerprints.h"
#include "engine/data/image.h"

namespace traind {

// What a scan learns of each photo in a remote set, kept in the cache, so that a later scan requests only the photos
// that are new. Thread-safe.
class KnownHeaders {
 public:
  struct Photo {
    Stamp stamp;
    Image::Header header;
    // Its copy key at Effort::kProbe, or 0.
    uint64_t probe = 0;
  };

  // `set` tells it from other sets, and is to have about `count` photos.
  KnownHeaders(const DataCache& cache, const std::string& set, int64_t count);

  // The memory that it takes for each photo.
  static int64_t bytes_each() { return 3 * sizeof(Photo); }

  std::optional<Photo> find(Stamp stamp) const;
  void add(const Photo& photo);
  // Keeps those that were added and, for a scan that did not end, those that were known before.
  void save(bool is_complete);

 private:
  CacheHold hold_;
  const std::string name_;
  // By stamp.
  std::vector<Photo> known_;
  std::mutex mutex_;
  std::vector<Photo> added_;
  bool has_news_ = false;
};

}  // namespace traind
