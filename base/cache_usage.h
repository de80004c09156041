#pragma once

// The cache as a whole, for the daemon.

#include <span>

#include "base/cache_kind.h"
#include "base/data_cache.h"

namespace traind {

struct CacheUsage {
  int64_t entries = 0;
  int64_t bytes = 0;
  int64_t held_bytes = 0;
};

// These two walk over all entries, and throw if the cache cannot be read.
PerCacheKind<CacheUsage> measure_cache(const DataCache& cache);
// Removes the entries of these kinds that are not held, and tells what they were.
CacheUsage clear_cache(const DataCache& cache, std::span<const CacheKind> kinds);

// The bytes as they were last counted, which costs one read.
PerCacheKind<int64_t> counted_cache_bytes(const DataCache& cache);

// A share of what would be free on the disk if the cache were empty. The cache need not exist yet, but the folder above
// it must.
int64_t default_cache_limit(const std::filesystem::path& root);

}  // namespace traind
