#pragma once

// The cache's entries as files. An entry's name is a hash in hexadecimal, a dot and an extension that its kind has.
// Any other file is someone else's, and is neither counted nor removed.

#include <sys/stat.h>

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include "base/cache_kind.h"
#include "base/hold_file.h"

namespace traind {

struct CacheEntry {
  CacheKind kind;
  // An entry and its unfinished file have the same id.
  uint64_t id;
  const std::filesystem::path& path;
  // Its disk space.
  int64_t bytes;
  // In nanoseconds since 1970.
  int64_t last_use;

  bool is_in(const HoldFile& hold) const { return hold.kind() == kind && hold.contains(id); }
  // Whether one that has not ended contains it.
  bool is_held(const std::vector<HoldFile>& holds) const;
};

uint64_t id_of_entry(std::string_view name);
// The name under which an entry is written. It states the room that is reserved for it.
std::string unfinished_name(std::string_view name, int64_t most_bytes);

// What an entry of this size takes: whole blocks, and its name in its folder and in holds.
int64_t disk_bytes(int64_t file_bytes);
int64_t disk_bytes(const struct stat& status);

// In no order. `visit` may remove the entry.
void for_each_entry(const std::filesystem::path& root, const std::function<void(const CacheEntry&)>& visit);

}  // namespace traind
