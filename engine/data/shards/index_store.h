#pragma once

#include <filesystem>

#include "base/cache_hold.h"
#include "engine/data/shards/shard_index.h"

namespace traind {

// Keeps shards' indexes in the cache, for all jobs, and in the job's own folder, where no limit reaches them. Holds
// those in the cache for as long as it lives. Thread-safe.
class IndexStore {
 public:
  // Either place may be missing.
  IndexStore(const DataCache& cache, std::filesystem::path own_folder);

  // Builds it, with reads of this length, unless a sound one is kept for this version of the shard.
  ShardIndex get(const File& shard, const IndexOptions& options, int64_t block_bytes);

 private:
  void keep_own(const std::string& name, const ShardIndex& index, bool is_in_cache);

  CacheHold hold_;
  std::filesystem::path own_folder_;
};

}  // namespace traind
