#include "engine/data/volumes/cache.h"

#include <fmt/format.h>

#include "engine/data/cache_entry.h"
#include "engine/data/fingerprints.h"

namespace traind {

std::string remembered(CacheHold& hold, std::string_view key, std::string_view extension,
                       const std::function<std::string()>& make) {
  const std::string name = cache_entry_name(key, extension);
  if (const std::optional<File> file = hold.find(name)) return file->read_all();
  std::string text = make();
  hold.store(name, text);
  return text;
}

uint64_t content_hash(const File& file, CacheHold& hold) {
  // A smaller file is hashed faster than the result could be saved.
  constexpr int64_t kLeastBytesToRemember = 4 << 20;
  const Stamp stamp = stamp_of(file);
  if (stamp.bytes < kLeastBytesToRemember) return hash_of(file);
  // If the file is written meanwhile, it never has this stamp again.
  const std::string key = fmt::format("{} {}", stamp.bytes, stamp.version);
  return std::stoull(remembered(hold, key, "hash", [&] { return std::to_string(hash_of(file)); }));
}

}  // namespace traind
