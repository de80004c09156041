#include "base/cache_counts.h"

#include <mutex>
#include <utility>

namespace traind {
namespace {

std::mutex mutex;
CacheCounts counts;

}  // namespace

void count_cache_read(CacheKind kind, bool is_hit) {
  const std::scoped_lock lock(mutex);
  ++(is_hit ? counts.hits : counts.misses)[kind];
}

void count_fetched_bytes(int64_t bytes) {
  const std::scoped_lock lock(mutex);
  counts.fetched_bytes += bytes;
}

void add_cache_counts(const CacheCounts& more) {
  const std::scoped_lock lock(mutex);
  for (const CacheKind kind : kCacheKinds) {
    counts.hits[kind] += more.hits[kind];
    counts.misses[kind] += more.misses[kind];
  }
  counts.fetched_bytes += more.fetched_bytes;
}

CacheCounts cache_counts() {
  const std::scoped_lock lock(mutex);
  return counts;
}

CacheCounts take_cache_counts() {
  const std::scoped_lock lock(mutex);
  return std::exchange(counts, {});
}

}  // namespace traind
