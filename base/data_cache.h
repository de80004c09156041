#pragma once

// The part of the cache that holds copies of data sets, and its limit. Any number of processes may share it.

#include <cstdint>
#include <filesystem>
#include <mutex>
#include <string>
#include <vector>

#include "base/file.h"

namespace traind {

// Each entry is one file in photos() or volumes(), whose name starts with a hash in hexadecimal.
struct DataCache {
  std::filesystem::path photos() const { return root / "photos"; }
  std::filesystem::path volumes() const { return root / "volumes"; }

  // Removes the least recently used entries that are not held, until the rest fit the limit. None of these throw for
  // what the file system refuses.
  void trim() const;
  // The same, so that `bytes` more fit as well. If they cannot, it removes nothing and returns false.
  bool make_room(int64_t bytes) const;
  // Frees the disk space of all decoded photos at once, even of those that are held.
  void drop_photos() const;

  // Empty if there is no cache.
  std::filesystem::path root;
  int64_t limit_bytes = 0;
};

// Keeps entries of one folder from being trimmed until it is destroyed or its process dies, and marks them as used.
// Thread-safe.
class CacheHold {
 public:
  // Creates the folder, for its owner alone.
  explicit CacheHold(std::filesystem::path folder);
  ~CacheHold();

  // The entry need not exist yet. Returns false if the folder cannot be locked, in which case nothing trims it either.
  bool add(const std::filesystem::path& entry);
  // Of the holds that call this, one at a time goes on, until it calls end_turn() or is destroyed.
  bool take_turn();
  void end_turn();

 private:
  std::filesystem::path folder_;
  File lock_;
  std::mutex mutex_;
  std::vector<std::string> names_;
};

}  // namespace traind
