#include "engine/volumes/cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <xxhash.h>

#include <cerrno>
#include <system_error>

#include "base/error.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

// Raise it when the same key would give other content.
constexpr uint64_t kFormatVersion = 1;

[[noreturn]] void fail_to(const char* verb, const fs::path& path, const std::error_code& error) {
  const bool full = error.value() == ENOSPC || error.value() == EDQUOT;
  fail(full ? ErrorCode::kResourceExhausted : ErrorCode::kInternal, "cannot {} {}: {}", verb, path.string(),
       error.message());
}

std::error_code last_error() { return {errno, std::generic_category()}; }

}  // namespace

std::string identity_of(const File& file) {
  struct stat status{};
  if (::fstat(file.descriptor(), &status) != 0) fail_to("inspect", file.path(), last_error());
  return fmt::format("{} {} {}.{}", status.st_ino, status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
}

fs::path cache_entry(const fs::path& cache, std::string_view kind, std::string_view key) {
  const XXH128_hash_t hash = XXH3_128bits_withSeed(key.data(), key.size(), kFormatVersion);
  return cache / fmt::format("{:016x}{:016x}.{}", hash.high64, hash.low64, kind);
}

// The unfinished file is also the lock. It goes only once the entry exists, so until then all lock the same file, and
// what a killed writer left is overwritten by the next.
void fill_once(const fs::path& entry, const std::function<void(File&)>& write) {
  if (fs::exists(entry)) return;
  std::error_code error;
  fs::create_directories(entry.parent_path(), error);
  if (error) fail_to("create", entry.parent_path(), error);
  const fs::path unfinished = entry.string() + ".partial";
  File file = File::open(unfinished, O_WRONLY | O_CREAT, 0600);
  while (::flock(file.descriptor(), LOCK_EX) != 0) {
    if (errno != EINTR) fail_to("lock", unfinished, last_error());
  }
  if (fs::exists(entry)) {
    fs::remove(unfinished, error);
    return;
  }
  fs::resize_file(unfinished, 0);
  try {
    write(file);
    file.sync();
  } catch (...) {
    fs::resize_file(unfinished, 0, error);  // A full disk gets its space back.
    throw;
  }
  fs::rename(unfinished, entry, error);
  if (error) fail_to("create", entry, error);
}

}  // namespace traind
