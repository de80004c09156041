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

void DiskCache::store(std::string_view key, std::string_view value) const {
  if (folder_.empty()) return;
  const std::string name = digest(key);
  const std::filesystem::path draft = folder_ / fmt::format("{}.{}.draft", name, gettid());
  const std::string entry = digest(value).append(value);
  try {
    std::filesystem::create_directories(folder_);
    File::open(draft, O_WRONLY | O_CREAT | O_TRUNC).write(std::as_bytes(std::span(entry)));
    std::filesystem::rename(draft, folder_ / name);
  } catch (const std::runtime_error&) {
    unlink(draft.c_str());
  }
}

}  // namespace traind::gpu
