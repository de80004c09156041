#pragma once

#include <cstdint>
#include <filesystem>

namespace traind {

// The part of the cache that holds what can be made or fetched again of data sets, and its limit. Any number of
// processes may share it. They add to it through base/cache_hold.h.
struct DataCache {
  std::filesystem::path photos() const { return root / "photos"; }
  // Empty if there is no cache.
  std::filesystem::path volumes() const { return root.empty() ? root : root / "volumes"; }

  // Removes the least recently used entries that are not held, until the rest fit the limit. Neither of these throws
  // for what the file system refuses.
  void trim() const;
  // Frees the disk space of all decoded photos and copies of objects at once, even of those that are held.
  void free_disk() const;

  // Empty if there is no cache.
  std::filesystem::path root;
  int64_t limit_bytes = 0;
};

}  // namespace traind
