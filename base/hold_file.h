#pragma once

// The set of entries that one CacheHold holds, as a file that other processes can consult. Its owner keeps a lock on
// it, which the kernel ends with the process. So a hold on a million entries takes one descriptor and no memory.

#include <filesystem>
#include <optional>
#include <vector>

#include "base/cache_kind.h"
#include "base/file.h"

namespace traind {

// Nanoseconds since 1970.
int64_t now_in_nanoseconds();

class HoldFile {
 public:
  // Makes one, for a caller that has the ledger's lock.
  static HoldFile create(const std::filesystem::path& root, CacheKind kind);
  // All of a cache's, as they are now.
  static std::vector<HoldFile> list(const std::filesystem::path& root);

  CacheKind kind() const { return kind_; }
  // Thread-safe.
  bool contains(uint64_t id) const;

  // For its owner, who has the ledger's lock for `add`.
  void add(uint64_t id);
  void note_end();
  bool was_removed() const;

  // For the others.
  bool is_of_this_process() const;
  bool has_ended() const { return has_ended_; }
  // Empty if it has not ended, or if its process died.
  std::optional<int64_t> end_time() const;
  void remove() const;

 private:
  HoldFile(File file, CacheKind kind, bool has_ended) : file_(std::move(file)), kind_(kind), has_ended_(has_ended) {}

  // The offset at which the id belongs, or nothing if it is there.
  std::optional<int64_t> free_place_for(uint64_t id) const;

  File file_;
  CacheKind kind_;
  bool has_ended_;
};

}  // namespace traind
