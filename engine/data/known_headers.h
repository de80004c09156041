#pragma once

#include <mutex>

#include "base/cache_hold.h"
#include "engine/data/fingerprints.h"
#include "engine/data/format.h"
#include "engine/data/image.h"

namespace traind {

// What a scan learns of each photo in a remote set, so that a later scan requests only the photos that are new. It is
// kept in the cache or, if that has no room, in the job's own folder. Thread-safe.
class KnownHeaders {
 public:
  struct Photo {
    Stamp stamp;
    Image::Header header;
    // Its copy key at Effort::kProbe, or 0.
    uint64_t probe = 0;
  };

  KnownHeaders(const ScanRequest& request, int64_t photos);

  // The memory that it takes for each photo.
  static int64_t bytes_each() { return 3 * sizeof(Photo); }

  std::optional<Photo> find(Stamp stamp) const;
  void add(const Photo& photo);
  // Keeps those that were added and, for a scan that did not end, those that were known before.
  void save(bool is_complete);

 private:
  CacheHold hold_;
  const std::string name_;
  // Empty if the job has no folder yet.
  const std::filesystem::path own_folder_;
  // By stamp.
  std::vector<Photo> known_;
  std::mutex mutex_;
  std::vector<Photo> added_;
  bool has_news_ = false;
};

}  // namespace traind
