#pragma once

#include <algorithm>

#include "base/cache_counts.h"
#include "traind/internal/worker.pb.h"

namespace traind {

inline internal::CacheReads to_message(const CacheCounts& counts) {
  internal::CacheReads reads;
  reads.mutable_hits()->Assign(counts.hits.begin(), counts.hits.end());
  reads.mutable_misses()->Assign(counts.misses.begin(), counts.misses.end());
  reads.set_fetched_bytes(counts.fetched_bytes);
  return reads;
}

inline CacheCounts counts_of(const internal::CacheReads& reads) {
  CacheCounts counts{.fetched_bytes = reads.fetched_bytes()};
  std::copy_n(reads.hits().begin(), std::min<size_t>(reads.hits_size(), kCacheKinds.size()), counts.hits.begin());
  std::copy_n(reads.misses().begin(), std::min<size_t>(reads.misses_size(), kCacheKinds.size()), counts.misses.begin());
  return counts;
}

}  // namespace traind
