#include "engine/data/volumes/cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <xxhash.h>

#include <cerrno>
#include <system_error>

#include "base/cache_hold.h"
#include "base/error.h"
#include "engine/data/fingerprints.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

// Raise it when the same key would give other content.
constexpr uint64_t kFormatVersion = 2;
// A smaller file is hashed faster than the result could be saved.
constexpr int64_t kLeastBytesToRemember = 4 << 20;

[[noreturn]] void fail_to(const char* verb, const fs::path& path, const std::error_code& error) {
  const bool full = error.value() == ENOSPC || error.value() == EDQUOT;
  fail(full ? ErrorCode::kResourceExhausted : ErrorCode::kInternal, "cannot {} {}: {}", verb, path.string(),
       error.message());
}

std::error_code last_error() { return {errno, std::generic_category()}; }

}  // namespace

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

std::string remembered(const fs::path& entry, const std::function<std::string()>& make) {
  CacheHold hold(entry.parent_path());
  hold.add(entry);
  fill_once(entry, [&](File& file) {
    const std::string text = make();
    file.write(std::as_bytes(std::span(text)));
  });
  return File::open(entry, O_RDONLY).read_all();
}

uint64_t content_hash(const File& file, const fs::path& cache) {
  const Stamp stamp = stamp_of(file);
  if (cache.empty() || stamp.bytes < kLeastBytesToRemember) return hash_of(file);
  // If the file is written meanwhile, it never has this stamp again.
  const fs::path entry = cache_entry(cache, "hash", fmt::format("{} {}", stamp.bytes, stamp.version));
  return std::stoull(remembered(entry, [&] { return std::to_string(hash_of(file)); }));
}

}  // namespace traind
