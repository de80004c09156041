#pragma once

// The cache's size, kept in a file so that adding an entry needs no walk over the others. That file is also the lock
// under which entries are made, held and removed. An entry is counted before it exists, so a process that is killed
// leaves the count too high and never too low, and each walk puts it right.

#include <vector>

#include "base/cache_entries.h"
#include "base/data_cache.h"

namespace traind {

// Has the lock for as long as it lives. It throws what the file system refuses.
class CacheLedger {
 public:
  // Creates the cache's folder, and waits for the lock.
  explicit CacheLedger(const DataCache& cache);

  // Gives the last count without waiting. Zeros if there is none.
  static PerCacheKind<int64_t> peek(const DataCache& cache);

  int64_t bytes() const;
  // Counts more, or less, for an entry that is held.
  void add(CacheKind kind, int64_t bytes);

  // Evicts the least recently used entries that are not held, indexes last, so that `bytes` more of this kind fit. If
  // they cannot, it returns false, and has evicted nothing unless `at_any_rate`.
  bool make_room(CacheKind kind, int64_t bytes, bool at_any_rate = false);
  // The same at any rate, but it also evicts the copies of objects that only this process holds.
  bool make_room_from_own_objects(int64_t bytes);
  // Counts all entries again, and evicts what is over the limit.
  void trim();
  // Counts all entries again if a process has died with a hold, or if many holds have ended.
  void catch_up();

 private:
  class Candidates;
  struct Counts {
    uint64_t format = 0;
    PerCacheKind<int64_t> bytes{};
    // What was not held at the last walk. No more can be evicted until a hold ends.
    PerCacheKind<int64_t> unheld_bytes{};
  };
  // How much has to go.
  struct Goal {
    int64_t excess = 0;
    bool spares_indexes = false;
  };

  Goal goal_for(CacheKind kind, int64_t bytes) const;
  bool is_in_reach(const Goal& goal) const;
  // Also marks the entries of holds that have ended as used, and removes those holds.
  Candidates recount(const std::vector<HoldFile>& holds);
  void evict(const Goal& goal, Candidates candidates, const std::vector<HoldFile>& holds);
  bool shrink_to(int64_t most_bytes, const std::vector<HoldFile>& holds);
  void save();

  const DataCache cache_;
  File file_;
  Counts counts_;
};

}  // namespace traind
