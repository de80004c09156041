#include "server/store/gpu_cache.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <string>
#include <vector>

#include "base/cache_entries.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

// As gpu::DiskCache names its entries and the drafts that a killed worker leaves.
bool is_entry(std::string_view name) {
  constexpr size_t kDigits = 32;
  const size_t digits = std::min(name.find_first_not_of("0123456789abcdef"), name.size());
  return digits == kDigits && (name.size() == kDigits || name.ends_with(".draft"));
}

}  // namespace

void trim_gpu_cache(const fs::path& cache, int64_t most_bytes) {
  struct Entry {
    time_t last_use;
    int64_t bytes;
    std::string path;
  };
  std::vector<Entry> entries;
  int64_t total = 0;
  for (const char* folder : {"kernels", "choices"}) {
    std::error_code error;
    for (fs::directory_iterator found(cache / "gpu" / folder, error); !error && found != fs::end(found);
         found.increment(error)) {
      struct stat status{};
      if (!is_entry(found->path().filename().native()) || ::lstat(found->path().c_str(), &status) != 0) continue;
      entries.push_back({std::max(status.st_atime, status.st_mtime), disk_bytes(status), found->path()});
      total += entries.back().bytes;
    }
  }
  std::ranges::sort(entries, {}, &Entry::last_use);
  for (const Entry& entry : entries) {
    if (total <= most_bytes) break;
    if (::unlink(entry.path.c_str()) == 0) total -= entry.bytes;
  }
}

}  // namespace traind
