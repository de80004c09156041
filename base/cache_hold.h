#pragma once

#include <atomic>
#include <chrono>
#include <filesystem>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>

#include "base/cache_kind.h"
#include "base/data_cache.h"
#include "base/file.h"

namespace traind {

class CacheLedger;
class HoldFile;

// Adds entries of one kind to the cache, within its limit. Those that it has added or found are not evicted until it is
// destroyed or its process dies, and then count as just used. Names are as base/cache_entries.h says. Thread-safe.
// Only `fill` throws for what the file system refuses, and only `fill` needs there to be a cache.
class CacheHold {
 public:
  enum class Admission : uint8_t {
    kAdmitted,
    kOverLimit,   // It alone is larger than the limit.
    kCrowdedOut,  // Too much of the limit is held.
    kDiskFull,
    kUnavailable,
  };

  // Touches no file yet.
  CacheHold(DataCache cache, CacheKind kind);
  ~CacheHold();

  const DataCache& cache() const { return cache_; }
  std::filesystem::path path_of(std::string_view name) const;

  // Holds the entry, if it exists.
  bool keep(std::string_view name);
  // The same, and opens it for reading.
  std::optional<File> find(std::string_view name);

  // For an entry that is filled in place: makes sure that it exists with this size, and holds it. What is new of it is
  // zeros. It leaves the last of the disk to checkpoints.
  Admission allocate(std::string_view name, int64_t bytes);

  // For an entry that has proved wrong, whoever holds it.
  void remove(std::string_view name);

  // These two make an entry that is whole or absent, also after a kill or a loss of power.
  // Replaces the entry, and returns false if there is no room.
  bool store(std::string_view name, std::string_view contents);
  // For an entry that a job cannot do without: has `write` make it unless it exists. If there is no room, this process
  // gives up its copies of objects, and failing that exceeds the limit. Of several threads or processes that want the
  // entry, one writes it and the rest wait.
  void fill(std::string_view name, int64_t most_bytes, const std::function<void(File&)>& write);

 private:
  using Clock = std::chrono::steady_clock;
  struct Refusal {
    Admission reason;
    int64_t bytes;
    Clock::time_point time;
  };

  bool has(std::string_view name) const;
  // Holds the entry whether or not it exists.
  void hold(CacheLedger& ledger, std::string_view name);
  Admission make(std::string_view name, int64_t bytes);
  // False if there is no room.
  bool write_whole(std::string_view name, int64_t most_bytes, bool is_needed, const std::function<void(File&)>& write);

  const DataCache cache_;
  const CacheKind kind_;
  mutable std::mutex mutex_;
  // Null until something is held.
  std::shared_ptr<HoldFile> held_;
  std::optional<Refusal> last_refusal_;
  // Whether `fill` has found that giving up copies of objects is not enough.
  std::atomic<bool> has_spent_objects_ = false;
};

// Whether the disk that has this file or folder can spare so many bytes for the cache.
bool disk_has_room(const std::filesystem::path& path, int64_t bytes);

}  // namespace traind
