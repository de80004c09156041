#include "base/cache_entries.h"

#include <fmt/format.h>
#include <sys/stat.h>

#include <algorithm>
#include <charconv>
#include <optional>

namespace traind {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kBlockBytes = 4096;
constexpr int64_t kNameBytes = 256;
constexpr size_t kDigitsOfId = 16;
constexpr std::string_view kUnfinished = ".partial";

bool has_extension(CacheKind kind, std::string_view extension) {
  constexpr auto kOfVolumes =
      std::to_array<std::string_view>({"image", "labels", "foreground", "hash", "values", "census", "fingerprint"});
  switch (kind) {
    case CacheKind::kObjects: return extension == "object";
    case CacheKind::kIndexes: return extension == "index";
    case CacheKind::kVolumes: return std::ranges::find(kOfVolumes, extension) != kOfVolumes.end();
    case CacheKind::kPhotos: return extension == "pixels";
  }
  return false;
}

// The room that the name reserves. Nothing if it is not an entry's name.
std::optional<int64_t> parse_name(CacheKind kind, std::string_view name) {
  const size_t digits = name.find_first_not_of("0123456789abcdef");
  if ((digits != kDigitsOfId && digits != 2 * kDigitsOfId) || name[digits] != '.') return std::nullopt;
  name.remove_prefix(digits + 1);
  int64_t reserved = 0;
  if (name.ends_with(kUnfinished)) {
    name.remove_suffix(kUnfinished.size());
    if (const size_t dot = name.find('.'); dot != std::string_view::npos) {
      if (std::from_chars(name.begin() + dot + 1, name.end(), reserved).ptr != name.end()) return std::nullopt;
      name = name.substr(0, dot);
    }
  }
  return has_extension(kind, name) ? std::optional(reserved) : std::nullopt;
}

int64_t nanoseconds(timespec time) { return time.tv_sec * 1'000'000'000 + time.tv_nsec; }

}  // namespace

bool CacheEntry::is_held(const std::vector<HoldFile>& holds) const {
  return std::ranges::any_of(holds, [&](const HoldFile& hold) { return !hold.has_ended() && is_in(hold); });
}

uint64_t id_of_entry(std::string_view name) {
  uint64_t id = 0;
  const std::string_view digits = name.substr(0, kDigitsOfId);
  std::from_chars(digits.begin(), digits.end(), id, 16);
  return id;
}

std::string unfinished_name(std::string_view name, int64_t most_bytes) {
  return fmt::format("{}.{}{}", name, most_bytes, kUnfinished);
}

int64_t disk_bytes(int64_t file_bytes) {
  return (file_bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes + kNameBytes;
}

int64_t disk_bytes(const struct stat& status) {
  return disk_bytes(std::max<int64_t>(status.st_size, status.st_blocks * S_BLKSIZE));
}

void for_each_entry(const fs::path& root, const std::function<void(const CacheEntry&)>& visit) {
  for (const CacheKind kind : kCacheKinds) {
    std::error_code error;
    for (fs::directory_iterator found(root / name_of(kind), error); !error && found != fs::end(found);
         found.increment(error)) {
      const std::string name = found->path().filename();
      const std::optional<int64_t> reserved = parse_name(kind, name);
      struct stat status{};
      if (!reserved || ::lstat(found->path().c_str(), &status) != 0 || !S_ISREG(status.st_mode)) continue;
      visit({kind, id_of_entry(name), found->path(), std::max(disk_bytes(status), disk_bytes(*reserved)),
             std::max(nanoseconds(status.st_atim), nanoseconds(status.st_mtim))});
    }
  }
}

}  // namespace traind
