#include "engine/data/cache_entry.h"

#include <fmt/format.h>
#include <xxhash.h>

namespace traind {

std::string cache_entry_name(std::string_view key, std::string_view extension) {
  // Raise it when the same key would give other content.
  constexpr uint64_t kFormatVersion = 2;
  const XXH128_hash_t hash = XXH3_128bits_withSeed(key.data(), key.size(), kFormatVersion);
  return fmt::format("{:016x}{:016x}.{}", hash.high64, hash.low64, extension);
}

}  // namespace traind
