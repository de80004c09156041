#pragma once

#include <filesystem>
#include <mutex>
#include <string>
#include <vector>

#include "base/data_cache.h"
#include "base/file.h"

namespace traind {

// Trims the cache so that `bytes` more fit. If they cannot, it removes nothing and returns false.
bool make_room(const DataCache& cache, int64_t bytes);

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
