#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace traind {

enum class CacheKind : uint8_t { kObjects, kIndexes, kVolumes, kPhotos };
inline constexpr std::array kCacheKinds{CacheKind::kObjects, CacheKind::kIndexes, CacheKind::kVolumes,
                                        CacheKind::kPhotos};

template <typename Value>
struct PerCacheKind : std::array<Value, kCacheKinds.size()> {
  Value& operator[](CacheKind kind) { return this->at(static_cast<size_t>(kind)); }
  const Value& operator[](CacheKind kind) const { return this->at(static_cast<size_t>(kind)); }
};

// What users call it, which is also its folder in the cache.
constexpr std::string_view name_of(CacheKind kind) {
  constexpr auto kNames = std::to_array<std::string_view>({"objects", "indexes", "volumes", "photos"});
  return kNames.at(static_cast<size_t>(kind));
}

}  // namespace traind
