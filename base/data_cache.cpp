#include "base/data_cache.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <limits>
#include <numeric>

#include "base/cache_ledger.h"
#include "base/cache_usage.h"
#include "base/error.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kPartOfFreeDisk = 4;

bool is_there(const fs::path& root) {
  std::error_code ignored;
  return fs::is_directory(root, ignored);
}

}  // namespace

void DataCache::trim() const {
  try {
    if (is_there(root)) CacheLedger(*this).trim();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): what cannot be locked cannot be added to either.
  }
}

// A file that is open keeps its space when it is only unlinked. Unlinking comes first, as that stops its refilling.
void DataCache::free_disk() const {
  if (!is_there(root)) return;
  for_each_entry(root, [](const CacheEntry& entry) {
    if (entry.kind != CacheKind::kPhotos && entry.kind != CacheKind::kObjects) return;
    const File file(::open(entry.path.c_str(), O_WRONLY | O_CLOEXEC | O_NOFOLLOW), entry.path);
    ::unlink(entry.path.c_str());
    std::ignore = ::ftruncate(file.descriptor(), 0);
  });
  trim();
}

PerCacheKind<CacheUsage> measure_cache(const DataCache& cache) {
  PerCacheKind<CacheUsage> usage{};
  const std::vector<HoldFile> holds = HoldFile::list(cache.root);
  for_each_entry(cache.root, [&](const CacheEntry& entry) {
    CacheUsage& part = usage[entry.kind];
    ++part.entries;
    part.bytes += entry.bytes;
    if (entry.is_held(holds)) part.held_bytes += entry.bytes;
  });
  return usage;
}

// Freeing blocks can take milliseconds, and running jobs need the lock meanwhile. So it is taken for one entry at a
// time, and the entry stays open until it has been released.
CacheUsage clear_cache(const DataCache& cache, std::span<const CacheKind> kinds) {
  CacheUsage removed;
  if (!is_there(cache.root)) return removed;
  for_each_entry(cache.root, [&](const CacheEntry& entry) {
    if (std::ranges::find(kinds, entry.kind) == kinds.end()) return;
    const File file(::open(entry.path.c_str(), O_PATH | O_CLOEXEC | O_NOFOLLOW), entry.path);
    const CacheLedger ledger(cache);
    if (entry.is_held(HoldFile::list(cache.root)) || ::unlink(entry.path.c_str()) != 0) return;
    ++removed.entries;
    removed.bytes += entry.bytes;
  });
  // Without a limit, this only counts what is left.
  DataCache{cache.root, std::numeric_limits<int64_t>::max()}.trim();
  return removed;
}

PerCacheKind<int64_t> counted_cache_bytes(const DataCache& cache) { return CacheLedger::peek(cache); }

int64_t default_cache_limit(const fs::path& root) {
  const PerCacheKind<int64_t> counted = CacheLedger::peek({root});
  int64_t taken = std::reduce(counted.begin(), counted.end());
  if (taken == 0) for_each_entry(root, [&](const CacheEntry& entry) { taken += entry.bytes; });
  const fs::space_info disk = fs::space(is_there(root) ? root : root.parent_path());
  return (static_cast<int64_t>(disk.available) + taken) / kPartOfFreeDisk;
}

}  // namespace traind
