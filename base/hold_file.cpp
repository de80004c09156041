#include "base/hold_file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <chrono>
#include <random>

#include "base/error.h"

// The file is a hash table that grows without moving anything. Each level has eight times the buckets of the one
// before, and an id goes to its bucket in the first level where that has room. The end time precedes the levels.

namespace traind {
namespace {

namespace fs = std::filesystem;

using Bucket = std::array<uint64_t, 64>;
constexpr int64_t kGrowth = 8;

fs::path folder_of_holds(const fs::path& root) { return root / ".holds"; }

// Tells it from the processes of all machines.
const std::string& mark_of_process() {
  static const std::string mark = [] {
    std::random_device random;
    return fmt::format(".{:08x}{:08x}-", random(), random());
  }();
  return mark;
}

// Zero marks a free place.
uint64_t as_stored(uint64_t id) { return id == 0 ? 1 : id; }

}  // namespace

int64_t now_in_nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

HoldFile HoldFile::create(const fs::path& root, CacheKind kind) {
  const fs::path folder = folder_of_holds(root);
  ::mkdir(folder.c_str(), 0700);
  const fs::path path = folder / fmt::format("{}{}{}", name_of(kind), mark_of_process(), now_in_nanoseconds());
  File file = File::open(path, O_RDWR | O_CREAT | O_EXCL, 0600);
  struct flock all{.l_type = F_WRLCK};
  if (::fcntl(file.descriptor(), F_OFD_SETLK, &all) != 0) fail(ErrorCode::kInternal, "cannot lock {}", path.string());
  return {std::move(file), kind, false};
}

std::vector<HoldFile> HoldFile::list(const fs::path& root) {
  std::vector<HoldFile> holds;
  std::error_code error;
  for (fs::directory_iterator found(folder_of_holds(root), error); !error && found != fs::end(found);
       found.increment(error)) {
    for (const CacheKind kind : kCacheKinds) {
      if (found->path().stem() != name_of(kind)) continue;
      try {
        File file = File::open(found->path(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK);
        struct flock all{.l_type = F_RDLCK};
        const bool has_ended = ::fcntl(file.descriptor(), F_OFD_GETLK, &all) == 0 && all.l_type == F_UNLCK;
        holds.push_back({std::move(file), kind, has_ended});
      } catch (const Error& failure) {
        // Passing over a hold that is still there would take its entries for unused.
        if (failure.code() != ErrorCode::kNotFound) throw;
      }
    }
  }
  if (error && error != std::errc::no_such_file_or_directory) {
    fail(ErrorCode::kInternal, "cannot list {}: {}", folder_of_holds(root).string(), error.message());
  }
  return holds;
}

std::optional<int64_t> HoldFile::free_place_for(uint64_t id) const {
  for (int64_t first = 1, buckets = 1;; first += buckets, buckets *= kGrowth) {
    const auto offset = static_cast<int64_t>((first + id % buckets) * sizeof(Bucket));
    Bucket bucket{};  // What lies beyond the file's end is free.
    if (TEMP_FAILURE_RETRY(::pread(file_.descriptor(), bucket.data(), sizeof(bucket), offset)) < 0) {
      fail(ErrorCode::kInternal, "cannot read {}", file_.path().string());
    }
    for (size_t place = 0; place < bucket.size(); ++place) {
      if (bucket[place] == id) return std::nullopt;
      if (bucket[place] == 0) return offset + place * sizeof(id);
    }
  }
}

bool HoldFile::contains(uint64_t id) const { return !free_place_for(as_stored(id)); }

void HoldFile::add(uint64_t id) {
  const std::array stored{as_stored(id)};
  if (const std::optional<int64_t> place = free_place_for(stored[0])) {
    // NFS shows a write to other machines once a descriptor of the file is closed.
    file_.share().write_at(*place, std::as_bytes(std::span(stored)));
  }
}

void HoldFile::note_end() {
  const int64_t time = now_in_nanoseconds();
  std::ignore = ::pwrite(file_.descriptor(), &time, sizeof(time), 0);
}

bool HoldFile::was_removed() const {
  struct stat status{};
  return ::fstat(file_.descriptor(), &status) != 0 || status.st_nlink == 0;
}

bool HoldFile::is_of_this_process() const { return file_.path().extension().native().starts_with(mark_of_process()); }

std::optional<int64_t> HoldFile::end_time() const {
  int64_t time = 0;
  if (!has_ended_ || ::pread(file_.descriptor(), &time, sizeof(time), 0) != sizeof(time) || time == 0) {
    return std::nullopt;
  }
  return time;
}

void HoldFile::remove() const { ::unlink(file_.path().c_str()); }

}  // namespace traind
