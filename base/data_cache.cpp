#include "base/data_cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <system_error>
#include <tuple>
#include <utility>

#include "base/cache_hold.h"

// A folder's lock file has a byte for each entry. A hold is a shared lock on that byte, and removing the entry takes
// an exclusive one. So a hold on thousands of entries needs one descriptor, and the kernel ends it with its process.

namespace traind {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kLockName = ".lock";
constexpr size_t kDigitsOfByte = 15;
// Beyond all entries' bytes.
constexpr int64_t kTurnByte = int64_t{1} << (4 * kDigitsOfByte);

// An entry and its unfinished file have the same byte.
int64_t byte_of(std::string_view name) {
  uint64_t byte = 0;
  const std::string_view digits = name.substr(0, kDigitsOfByte);
  std::from_chars(digits.begin(), digits.end(), byte, 16);
  return static_cast<int64_t>(byte);
}

// Its descriptor is -1 if it cannot be opened, and no byte can then be locked.
File open_lock(const fs::path& folder) {
  const fs::path path = folder / kLockName;
  return {::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600), path};
}

bool lock(const File& file, int command, short type, int64_t byte) {
  struct flock range{.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
  if (TEMP_FAILURE_RETRY(::fcntl(file.descriptor(), command, &range)) != 0) return false;
  return command != F_OFD_GETLK || range.l_type == F_UNLCK;
}

// Sets the access time, whatever the mount's options are.
void mark_used(const fs::path& entry) {
  const std::array<timespec, 2> times{{{.tv_nsec = UTIME_NOW}, {.tv_nsec = UTIME_OMIT}}};
  ::utimensat(AT_FDCWD, entry.c_str(), times.data(), 0);
}

struct Entry {
  std::string path;
  int64_t bytes;
  std::pair<int64_t, int64_t> last_use;
  const File* lock;
  int64_t byte;
};

void list_entries(const fs::path& folder, const File& lock, std::vector<Entry>& entries) {
  std::error_code error;
  for (fs::directory_iterator found(folder, error); !error && found != fs::end(found); found.increment(error)) {
    const std::string name = found->path().filename();
    struct stat status{};
    if (name == kLockName || ::lstat(found->path().c_str(), &status) != 0 || !S_ISREG(status.st_mode)) continue;
    const auto moment = [](timespec time) { return std::pair<int64_t, int64_t>(time.tv_sec, time.tv_nsec); };
    entries.push_back({found->path(), status.st_size, std::max(moment(status.st_atim), moment(status.st_mtim)), &lock,
                       byte_of(name)});
  }
}

bool remove_unless_held(const Entry& entry) {
  if (!lock(*entry.lock, F_OFD_SETLK, F_WRLCK, entry.byte)) return false;
  const bool is_removed = ::unlink(entry.path.c_str()) == 0;
  lock(*entry.lock, F_OFD_SETLK, F_UNLCK, entry.byte);
  return is_removed;
}

bool shrink_to(const DataCache& cache, int64_t most_bytes, bool only_if_enough) {
  const std::array folders{cache.photos(), cache.volumes()};
  const std::array locks{open_lock(folders[0]), open_lock(folders[1])};
  std::vector<Entry> entries;
  for (size_t index = 0; index < folders.size(); ++index) list_entries(folders[index], locks[index], entries);
  int64_t total = 0;
  for (const Entry& entry : entries) total += entry.bytes;
  if (total <= most_bytes) return true;

  std::erase_if(entries, [](const Entry& entry) { return !lock(*entry.lock, F_OFD_GETLK, F_WRLCK, entry.byte); });
  int64_t removable = 0;
  for (const Entry& entry : entries) removable += entry.bytes;
  if (only_if_enough && total - removable > most_bytes) return false;
  std::ranges::sort(entries, {}, &Entry::last_use);
  for (const Entry& entry : entries) {
    if (total <= most_bytes) break;
    if (remove_unless_held(entry)) total -= entry.bytes;
  }
  return total <= most_bytes;
}

}  // namespace

void DataCache::trim() const {
  if (!root.empty()) shrink_to(*this, limit_bytes, /*only_if_enough=*/false);
}

bool make_room(const DataCache& cache, int64_t bytes) {
  return !cache.root.empty() && shrink_to(cache, cache.limit_bytes - bytes, /*only_if_enough=*/true);
}

// A file that is open keeps its space when it is only unlinked. Unlinking comes first, as that stops its refilling.
void DataCache::free_disk() const {
  if (root.empty()) return;
  const File unused;
  std::vector<Entry> entries;
  list_entries(photos(), unused, entries);
  for (const Entry& entry : entries) {
    const File file(::open(entry.path.c_str(), O_WRONLY | O_CLOEXEC), entry.path);
    ::unlink(entry.path.c_str());
    std::ignore = ::ftruncate(file.descriptor(), 0);
  }
}

CacheHold::CacheHold(fs::path folder) : folder_(std::move(folder)) {
  std::error_code ignored;  // Writing an entry will report it.
  fs::create_directories(folder_.parent_path(), ignored);
  ::mkdir(folder_.c_str(), 0700);
  lock_ = open_lock(folder_);
}

CacheHold::~CacheHold() {
  for (const std::string& name : names_) mark_used(folder_ / name);
}

bool CacheHold::add(const fs::path& entry) {
  std::string name = entry.filename();
  if (!lock(lock_, F_OFD_SETLKW, F_RDLCK, byte_of(name))) return false;
  mark_used(entry);
  const std::scoped_lock guard(mutex_);
  names_.push_back(std::move(name));
  return true;
}

bool CacheHold::take_turn() { return lock(lock_, F_OFD_SETLKW, F_WRLCK, kTurnByte); }

void CacheHold::end_turn() { lock(lock_, F_OFD_SETLK, F_UNLCK, kTurnByte); }

}  // namespace traind
