#pragma once

// What this process has asked of the cache or, in a daemon, what its workers have. Thread-safe.

#include "base/cache_kind.h"

namespace traind {

struct CacheCounts {
  PerCacheKind<int64_t> hits{};
  PerCacheKind<int64_t> misses{};
  // From buckets.
  int64_t fetched_bytes = 0;
};

void count_cache_read(CacheKind kind, bool is_hit);
void count_fetched_bytes(int64_t bytes);
void add_cache_counts(const CacheCounts& more);

CacheCounts cache_counts();
// The same, and starts again from zero.
CacheCounts take_cache_counts();

}  // namespace traind
