#include "base/cache_hold.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "base/cache_ledger.h"
#include "base/error.h"

namespace traind {
namespace {

namespace fs = std::filesystem;
using Admission = CacheHold::Admission;

// A refusal stands for so long, so that reading what does not fit seldom takes the lock.
constexpr std::chrono::seconds kLifeOfRefusal{1};

std::optional<struct stat> status_of(const fs::path& path) {
  struct stat status{};
  return ::lstat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode) ? std::optional(status) : std::nullopt;
}

int64_t disk_bytes_of(const fs::path& path) {
  const std::optional<struct stat> status = status_of(path);
  return status ? disk_bytes(*status) : 0;
}

bool is_disk_full(int error) { return error == ENOSPC || error == EDQUOT; }

[[noreturn]] void fail_to(const char* verb, const fs::path& path) {
  const int error = errno;
  fail(is_disk_full(error) ? ErrorCode::kResourceExhausted : ErrorCode::kInternal, "cannot {} {}: {}", verb,
       path.string(), std::generic_category().message(error));
}

File create(const fs::path& path) {
  if (::mkdir(path.parent_path().c_str(), 0700) != 0 && errno != EEXIST) fail_to("create", path.parent_path());
  return File::open(path, O_RDWR | O_CREAT | O_NOFOLLOW, 0600);
}

}  // namespace

// Checkpoints need the disk more than the cache does, so a tenth of it stays free, within bounds.
bool disk_has_room(const fs::path& path, int64_t bytes) {
  struct statvfs disk{};
  if (::statvfs(path.c_str(), &disk) != 0) return false;
  const auto spared = std::clamp<int64_t>(disk.f_blocks * disk.f_frsize / 10, int64_t{1} << 30, int64_t{8} << 30);
  return static_cast<int64_t>(disk.f_bavail * disk.f_frsize) >= bytes + spared;
}

CacheHold::CacheHold(DataCache cache, CacheKind kind) : cache_(std::move(cache)), kind_(kind) {}

CacheHold::~CacheHold() {
  if (held_) held_->note_end();
}

fs::path CacheHold::path_of(std::string_view name) const { return cache_.root / name_of(kind_) / name; }

bool CacheHold::has(std::string_view name) const {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<const HoldFile> held = held_;
  lock.unlock();
  return held && held->contains(id_of_entry(name));
}

void CacheHold::hold(CacheLedger& ledger, std::string_view name) {
  std::unique_lock lock(mutex_);
  std::shared_ptr<HoldFile> held = held_;
  lock.unlock();
  if (!held || held->was_removed()) {
    ledger.catch_up();
    held = std::make_shared<HoldFile>(HoldFile::create(cache_.root, kind_));
    lock.lock();
    held_ = held;
    lock.unlock();
  }
  held->add(id_of_entry(name));
}

bool CacheHold::keep(std::string_view name) {
  const fs::path path = path_of(name);
  if (cache_.root.empty() || !status_of(path)) return false;
  try {
    if (has(name)) return true;
    CacheLedger ledger(cache_);
    hold(ledger, name);
    return status_of(path).has_value();
  } catch (const Error&) {
    return false;
  }
}

std::optional<File> CacheHold::find(std::string_view name) {
  if (!keep(name)) return std::nullopt;
  const fs::path path = path_of(name);
  File file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW), path);
  return file.descriptor() < 0 ? std::nullopt : std::optional(std::move(file));
}

Admission CacheHold::allocate(std::string_view name, int64_t bytes) {
  if (cache_.root.empty()) return Admission::kUnavailable;
  if (disk_bytes(bytes) > cache_.limit_bytes) return Admission::kOverLimit;
  const std::optional<struct stat> status = status_of(path_of(name));
  if (status && status->st_size >= bytes && keep(name)) return Admission::kAdmitted;
  {
    const std::scoped_lock lock(mutex_);
    if (last_refusal_ && bytes >= last_refusal_->bytes && Clock::now() - last_refusal_->time < kLifeOfRefusal) {
      return last_refusal_->reason;
    }
  }
  Admission admission = Admission::kUnavailable;
  try {
    admission = make(name, bytes);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kResourceExhausted) admission = Admission::kDiskFull;
  }
  if (admission != Admission::kAdmitted) {
    const std::scoped_lock lock(mutex_);
    last_refusal_ = Refusal{admission, bytes, Clock::now()};
  }
  return admission;
}

// The file gets its whole size at once, and so counts against the limit before it has filled. Where the file system can
// allocate it too, writing is quicker and cannot run out of room.
Admission CacheHold::make(std::string_view name, int64_t bytes) {
  const fs::path path = path_of(name);
  CacheLedger ledger(cache_);
  const std::optional<struct stat> status = status_of(path);
  if (status) hold(ledger, name);
  if (status && status->st_size >= bytes) return Admission::kAdmitted;
  const int64_t before = status ? disk_bytes(*status) : 0;
  const int64_t missing = disk_bytes(bytes) - before;
  if (!ledger.make_room(kind_, missing)) return Admission::kCrowdedOut;
  if (!disk_has_room(cache_.root, missing)) return Admission::kDiskFull;
  hold(ledger, name);
  const File file = create(path);
  ledger.add(kind_, missing);
  const bool has_size = TEMP_FAILURE_RETRY(::fallocate(file.descriptor(), 0, 0, bytes)) == 0 ||
                        (errno == EOPNOTSUPP && ::ftruncate(file.descriptor(), bytes) == 0);
  const Admission failure = is_disk_full(errno) ? Admission::kDiskFull : Admission::kUnavailable;
  if (!has_size) ::unlink(path.c_str());
  ledger.add(kind_, disk_bytes_of(path) - before - missing);
  return has_size ? Admission::kAdmitted : failure;
}

void CacheHold::remove(std::string_view name) {
  const fs::path path = path_of(name);
  if (cache_.root.empty() || !status_of(path)) return;
  try {
    CacheLedger ledger(cache_);
    const int64_t bytes = disk_bytes_of(path);
    if (::unlink(path.c_str()) == 0) ledger.add(kind_, -bytes);
  } catch (const Error&) {
    ::unlink(path.c_str());
  }
}

bool CacheHold::store(std::string_view name, std::string_view contents) {
  if (cache_.root.empty() || disk_bytes(std::ssize(contents)) > cache_.limit_bytes) return false;
  try {
    remove(name);
    return write_whole(name, std::ssize(contents), /*is_needed=*/false,
                       [&](File& file) { file.write(std::as_bytes(std::span(contents))); });
  } catch (const Error&) {
    return false;
  }
}

void CacheHold::fill(std::string_view name, int64_t most_bytes, const std::function<void(File&)>& write) {
  if (!keep(name)) write_whole(name, most_bytes, /*is_needed=*/true, write);
}

// The unfinished file is also the writers' lock. It is made only while there is no entry, and goes only by becoming the
// entry. So all lock the same file, and what a killed writer left is overwritten by the next.
bool CacheHold::write_whole(std::string_view name, int64_t most_bytes, bool is_needed,
                            const std::function<void(File&)>& write) {
  const fs::path path = path_of(name);
  const fs::path unfinished = path_of(unfinished_name(name, most_bytes));
  const int64_t reserved = disk_bytes(most_bytes);
  File file;
  {
    CacheLedger ledger(cache_);
    const bool exists = status_of(path).has_value();
    const bool is_new = !exists && !status_of(unfinished);
    if (is_new && !ledger.make_room(kind_, reserved, /*at_any_rate=*/is_needed)) {
      if (!is_needed) return false;
      if (!has_spent_objects_ && !ledger.make_room_from_own_objects(reserved)) has_spent_objects_ = true;
    }
    hold(ledger, name);
    if (exists) return true;
    if (is_new) ledger.add(kind_, reserved);
    file = create(unfinished);
  }
  if (TEMP_FAILURE_RETRY(::flock(file.descriptor(), LOCK_EX)) != 0) fail_to("lock", unfinished);
  if (status_of(path)) return true;
  // Another has finished it, and a third is replacing it.
  struct stat own{};
  const std::optional<struct stat> named = status_of(unfinished);
  if (::fstat(file.descriptor(), &own) != 0) fail_to("inspect", unfinished);
  if (!named || named->st_ino != own.st_ino) return write_whole(name, most_bytes, is_needed, write);

  if (::ftruncate(file.descriptor(), 0) != 0) fail_to("write", unfinished);
  try {
    write(file);
    file.sync();
  } catch (...) {
    std::ignore = ::ftruncate(file.descriptor(), 0);  // A full disk gets its space back.
    throw;
  }
  CacheLedger ledger(cache_);
  const int64_t counted = disk_bytes_of(path) + reserved;
  if (::rename(unfinished.c_str(), path.c_str()) != 0) fail_to("create", path);
  ledger.add(kind_, disk_bytes_of(path) - counted);
  return true;
}

}  // namespace traind
