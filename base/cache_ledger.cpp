#include "base/cache_ledger.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <numeric>

#include "base/error.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kFormat = 1;
constexpr int64_t kMostEndedHolds = 16;
// Objects would otherwise fill the cache before the indexes of their own set are made, and a set that is larger than
// the cache would evict every other set's indexes. So they leave this part of the limit to indexes,
constexpr int64_t kPartForIndexes = 32;
// and evict none unless those take more than this part.
constexpr int64_t kPartOfSafeIndexes = 4;
// A walk over many entries frees this part of the limit beyond the need, so that walks are rare.
constexpr int64_t kManyEntries = 256;
constexpr int64_t kPartFreedAhead = 32;

fs::path path_of_ledger(const DataCache& cache) { return cache.root / ".ledger"; }

int64_t sum_of(const PerCacheKind<int64_t>& bytes) { return std::reduce(bytes.begin(), bytes.end()); }

// Sets the access time, whatever the mount's options are.
void mark_used(const fs::path& entry, int64_t time) {
  const std::array<timespec, 2> times{{{time / 1'000'000'000, time % 1'000'000'000}, {.tv_nsec = UTIME_OMIT}}};
  ::utimensat(AT_FDCWD, entry.c_str(), times.data(), AT_SYMLINK_NOFOLLOW);
}

// The least goes first.
struct Rank {
  static Rank of(const CacheEntry& entry) { return {entry.kind == CacheKind::kIndexes, entry.last_use, entry.id}; }
  auto operator<=>(const Rank&) const = default;

  bool is_index;
  int64_t last_use;
  uint64_t id;
};

}  // namespace

// The bytes that could be evicted, by rank. Beyond some thousands of entries, neighbours are taken together under the
// later one's rank, so that the memory is bounded.
class CacheLedger::Candidates {
 public:
  void add(Rank rank, int64_t bytes) {
    if (std::ssize(groups_) == kMostGroups) merge();
    groups_.push_back({rank, bytes});
    bytes_ += bytes;
  }

  // The last rank that must go to free `needed` bytes, or a later one if no more than `wanted` go with it.
  std::optional<Rank> last_to_go(int64_t needed, int64_t wanted, bool spares_indexes) {
    std::ranges::sort(groups_, {}, &Group::rank);
    std::optional<Rank> last;
    int64_t freed = 0;
    for (const auto& [rank, bytes] : groups_) {
      if (rank.is_index && (spares_indexes || freed >= needed)) break;
      if (freed >= needed && freed + bytes > wanted) break;
      freed += bytes;
      last = rank;
    }
    return last;
  }

  // Held ones included.
  int64_t entries_walked = 0;

 private:
  static constexpr int64_t kMostGroups = 4096;
  struct Group {
    Rank rank;
    int64_t bytes;
  };

  // Leaves about half as many groups at the most.
  void merge() {
    std::ranges::sort(groups_, {}, &Group::rank);
    const int64_t most_bytes = 4 * bytes_ / kMostGroups;
    size_t last = 0;
    for (size_t index = 1; index < groups_.size(); ++index) {
      Group group = groups_[index];
      if (groups_[last].rank.is_index == group.rank.is_index && groups_[last].bytes + group.bytes <= most_bytes) {
        group.bytes += groups_[last].bytes;
      } else {
        ++last;
      }
      groups_[last] = group;
    }
    groups_.resize(last + 1);
  }

  std::vector<Group> groups_;
  int64_t bytes_ = 0;
};

CacheLedger::CacheLedger(const DataCache& cache) : cache_(cache) {
  std::error_code ignored;  // Opening the file reports it.
  fs::create_directories(cache.root, ignored);
  file_ = File::open(path_of_ledger(cache), O_RDWR | O_CREAT | O_NOFOLLOW, 0600);
  struct flock all{.l_type = F_WRLCK};
  if (TEMP_FAILURE_RETRY(::fcntl(file_.descriptor(), F_OFD_SETLKW, &all)) != 0) {
    fail(ErrorCode::kInternal, "cannot lock {}", file_.path().string());
  }
  if (::pread(file_.descriptor(), &counts_, sizeof(counts_), 0) != sizeof(counts_) || counts_.format != kFormat) {
    recount(HoldFile::list(cache_.root));
  }
}

PerCacheKind<int64_t> CacheLedger::peek(const DataCache& cache) {
  const fs::path path = path_of_ledger(cache);
  const File file(::open(path.c_str(), O_RDONLY | O_CLOEXEC), path);
  Counts counts;
  const bool is_read = ::pread(file.descriptor(), &counts, sizeof(counts), 0) == sizeof(counts);
  return is_read && counts.format == kFormat ? counts.bytes : PerCacheKind<int64_t>{};
}

int64_t CacheLedger::bytes() const { return sum_of(counts_.bytes); }

void CacheLedger::add(CacheKind kind, int64_t bytes) {
  if (bytes == 0) return;
  counts_.bytes[kind] += bytes;
  file_.write_at(0, std::as_bytes(std::span(&counts_, 1)));
}

// A full disk must not keep the cache from shrinking. If the write fails, the next to take the lock counts again.
void CacheLedger::save() {
  if (::pwrite(file_.descriptor(), &counts_, sizeof(counts_), 0) != sizeof(counts_)) {
    std::ignore = ::ftruncate(file_.descriptor(), 0);
  }
}

CacheLedger::Goal CacheLedger::goal_for(CacheKind kind, int64_t bytes) const {
  const int64_t limit = cache_.limit_bytes;
  const int64_t excess = this->bytes() + bytes - limit;
  if (kind != CacheKind::kObjects) return {excess};
  const int64_t indexes = counts_.bytes[CacheKind::kIndexes];
  return {excess + std::max<int64_t>(limit / kPartForIndexes - indexes, 0), indexes <= limit / kPartOfSafeIndexes};
}

bool CacheLedger::is_in_reach(const Goal& goal) const {
  const int64_t spared = goal.spares_indexes ? counts_.unheld_bytes[CacheKind::kIndexes] : 0;
  return goal.excess <= sum_of(counts_.unheld_bytes) - spared;
}

bool CacheLedger::make_room(CacheKind kind, int64_t bytes, bool at_any_rate) {
  const auto fits = [&] { return goal_for(kind, bytes).excess <= 0; };
  const auto is_worth_evicting = [&] {
    return is_in_reach(goal_for(kind, bytes)) || (at_any_rate && sum_of(counts_.unheld_bytes) > 0);
  };
  if (fits()) return true;
  const std::vector<HoldFile> holds = HoldFile::list(cache_.root);
  if (!is_worth_evicting() && std::ranges::none_of(holds, &HoldFile::has_ended)) return false;
  Candidates candidates = recount(holds);
  if (is_worth_evicting()) evict(goal_for(kind, bytes), std::move(candidates), holds);
  return fits();
}

bool CacheLedger::make_room_from_own_objects(int64_t bytes) {
  std::vector<HoldFile> holds = HoldFile::list(cache_.root);
  const auto is_own = [](const HoldFile& hold) {
    return hold.kind() == CacheKind::kObjects && hold.is_of_this_process() && !hold.has_ended();
  };
  return std::erase_if(holds, is_own) > 0 && shrink_to(cache_.limit_bytes - bytes, holds);
}

void CacheLedger::trim() { shrink_to(cache_.limit_bytes, HoldFile::list(cache_.root)); }

bool CacheLedger::shrink_to(int64_t most_bytes, const std::vector<HoldFile>& holds) {
  Candidates candidates = recount(holds);
  evict({bytes() - most_bytes}, std::move(candidates), holds);
  return bytes() <= most_bytes;
}

void CacheLedger::catch_up() {
  const std::vector<HoldFile> holds = HoldFile::list(cache_.root);
  const auto has_died = [](const HoldFile& hold) { return hold.has_ended() && !hold.end_time(); };
  if (std::ranges::any_of(holds, has_died) || std::ranges::count_if(holds, &HoldFile::has_ended) > kMostEndedHolds) {
    recount(holds);
  }
}

CacheLedger::Candidates CacheLedger::recount(const std::vector<HoldFile>& holds) {
  std::vector<std::pair<const HoldFile*, int64_t>> endings;
  for (const HoldFile& hold : holds) {
    if (hold.has_ended()) endings.emplace_back(&hold, hold.end_time().value_or(now_in_nanoseconds()));
  }
  Counts counts{.format = kFormat};
  Candidates candidates;
  for_each_entry(cache_.root, [&](const CacheEntry& entry) {
    Rank rank = Rank::of(entry);
    for (const auto& [hold, time] : endings) {
      if (time > rank.last_use && entry.is_in(*hold)) rank.last_use = time;
    }
    if (rank.last_use > entry.last_use) mark_used(entry.path, rank.last_use);
    ++candidates.entries_walked;
    counts.bytes[entry.kind] += entry.bytes;
    if (entry.is_held(holds)) return;
    counts.unheld_bytes[entry.kind] += entry.bytes;
    candidates.add(rank, entry.bytes);
  });
  counts_ = counts;
  save();
  for (const auto& [hold, time] : endings) hold->remove();
  return candidates;
}

void CacheLedger::evict(const Goal& goal, Candidates candidates, const std::vector<HoldFile>& holds) {
  if (goal.excess <= 0) return;
  const int64_t ahead = candidates.entries_walked < kManyEntries ? 0 : cache_.limit_bytes / kPartFreedAhead;
  const std::optional<Rank> last = candidates.last_to_go(goal.excess, goal.excess + ahead, goal.spares_indexes);
  if (!last) return;
  for_each_entry(cache_.root, [&](const CacheEntry& entry) {
    if (Rank::of(entry) > *last || entry.is_held(holds)) return;
    // One that cannot be removed is not counted on again.
    counts_.unheld_bytes[entry.kind] -= entry.bytes;
    if (::unlink(entry.path.c_str()) == 0) counts_.bytes[entry.kind] -= entry.bytes;
  });
  save();
}

}  // namespace traind
