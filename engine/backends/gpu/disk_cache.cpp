#include "engine/backends/gpu/disk_cache.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "engine/backends/gpu/unit.h"

// An entry is named by its key's digest, and holds its value's digest, then the value.

namespace traind::gpu {

std::optional<std::string> DiskCache::find(std::string_view key) const {
  if (folder_.empty()) return std::nullopt;
  const std::string name = digest(key);
  try {
    const std::string entry = File::open(folder_ / name, O_RDONLY).read_all();
    std::string value = entry.substr(std::min(name.size(), entry.size()));
    return entry.starts_with(digest(value)) ? std::optional(std::move(value)) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

bool DiskCache::store(std::string_view key, std::string_view value) const {
  const std::optional<Draft> entry = draft(key, value);
  if (!entry) return false;
  if (rename(entry->from.c_str(), entry->to.c_str()) == 0) return true;
  unlink(entry->from.c_str());
  return false;
}

std::optional<DiskCache::Draft> DiskCache::draft(std::string_view key, std::string_view value) const {
  if (folder_.empty()) return std::nullopt;
  const std::string name = digest(key);
  Draft paths{folder_ / fmt::format("{}.{}.draft", name, gettid()), folder_ / name};
  const std::string entry = digest(value).append(value);
  try {
    std::filesystem::create_directories(folder_);
    File::open(paths.from, O_WRONLY | O_CREAT | O_TRUNC).write(std::as_bytes(std::span(entry)));
    return paths;
  } catch (const std::runtime_error&) {
    unlink(paths.from.c_str());
    return std::nullopt;
  }
}

}  // namespace traind::gpu
