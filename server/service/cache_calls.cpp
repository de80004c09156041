// JobService's calls about the cache.

#include <fmt/format.h>

#include <algorithm>

#include "base/cache_counts.h"
#include "base/cache_usage.h"
#include "server/service/job_service.h"

namespace traind {
namespace {

CacheKind kind_named(const std::string& name) {
  const auto* found = std::ranges::find(kCacheKinds, name, [](CacheKind kind) { return name_of(kind); });
  if (found == kCacheKinds.end()) {
    refuse("the cache has no kind {:?}; it has objects, indexes, volumes and photos", name.substr(0, 64));
  }
  return *found;
}

}  // namespace

v1::Cache JobService::cache(const v1::GetCacheRequest& /*request*/) const {
  const DataCache cache = components_.folder.data_cache();
  const PerCacheKind<CacheUsage> usage = measure_cache(cache);
  const CacheCounts counts = cache_counts();
  v1::Cache reply;
  reply.set_limit_bytes(cache.limit_bytes);
  reply.set_fetched_bytes(counts.fetched_bytes);
  for (const CacheKind kind : kCacheKinds) {
    v1::CachePart& part = *reply.add_kinds();
    part.set_kind(std::string(name_of(kind)));
    part.set_entries(usage[kind].entries);
    part.set_bytes(usage[kind].bytes);
    part.set_in_use_bytes(usage[kind].held_bytes);
    part.set_hits(counts.hits[kind]);
    part.set_misses(counts.misses[kind]);
    if (const int64_t reads = part.hits() + part.misses(); reads > 0) {
      part.set_hit_rate(static_cast<double>(part.hits()) / static_cast<double>(reads));
    }
    reply.set_bytes(reply.bytes() + part.bytes());
    reply.set_in_use_bytes(reply.in_use_bytes() + part.in_use_bytes());
  }
  return reply;
}

v1::ClearedCache JobService::clear_cache(const v1::ClearCacheRequest& request) const {
  std::vector<CacheKind> kinds;
  for (const std::string& name : request.kinds()) {
    if (const CacheKind kind = kind_named(name); std::ranges::find(kinds, kind) == kinds.end()) kinds.push_back(kind);
  }
  if (kinds.empty()) kinds.assign(kCacheKinds.begin(), kCacheKinds.end());
  const CacheUsage removed = traind::clear_cache(components_.folder.data_cache(), kinds);
  v1::ClearedCache reply;
  reply.set_removed_entries(removed.entries);
  reply.set_removed_bytes(removed.bytes);
  *reply.mutable_cache() = cache({});
  return reply;
}

}  // namespace traind
