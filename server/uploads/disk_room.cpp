#include "server/uploads/disk_room.h"

#include <sys/statvfs.h>

#include <algorithm>
#include <system_error>

#include "base/text.h"

namespace traind {
namespace {

using namespace std::chrono_literals;

constexpr int64_t kLeastSpareBytes = 256 << 20;
constexpr int64_t kMostSpareBytes = int64_t{4} << 30;
constexpr int64_t kMostSpareInodes = 100'000;
constexpr int kSpareShare = 20;

// A new checkpoint is whole before an old one goes. Until a job has one, its planned memory bounds the size.
int64_t unwritten_checkpoint_bytes(const Store& store) {
  int64_t bytes = 0;
  for (const std::string& id : store.ids_in_state(v1::JOB_STATE_RUNNING)) {
    const std::optional<JobRecord> record = store.find(id);
    if (!record) continue;
    const std::vector<v1::Checkpoint> saved = store.checkpoints(id);
    const v1::CheckpointSpec& keeps = record->job.spec().checkpoint();
    // A job that keeps hundreds must not shut out uploads for days.
    const int64_t more = std::clamp<int64_t>(int64_t{keeps.keep_last()} + keeps.keep_best() - std::ssize(saved), 0, 8);
    bytes += saved.empty() ? record->job.planned_bytes() : (more + 1) * saved.back().bytes();
  }
  return bytes;
}

}  // namespace

void DiskRoom::require(int64_t bytes, int64_t files) {
  if (const auto now = std::chrono::steady_clock::now(); now > valid_until_) {
    checkpoint_bytes_ = unwritten_checkpoint_bytes(store_);
    valid_until_ = now + 2s;
  }
  struct statvfs disk{};
  if (::statvfs(folder_.root().c_str(), &disk) != 0) throw std::system_error(errno, std::generic_category(), "statvfs");
  const auto block = static_cast<int64_t>(disk.f_frsize);
  const int64_t free = static_cast<int64_t>(disk.f_bavail) * block;
  const int64_t spare = checkpoint_bytes_ + std::clamp(static_cast<int64_t>(disk.f_blocks) * block / kSpareShare,
                                                       kLeastSpareBytes, kMostSpareBytes);
  const int64_t needed = bytes + files * std::min<int64_t>(block, 4096);
  if (free - needed < spare) {
    fail(ErrorCode::kResourceExhausted,
         "the upload needs {} more, and the daemon's disk has {} free, of which {} is kept for checkpoints; delete "
         "uploads or jobs, or send less",
         format_bytes(needed), format_bytes(free), format_bytes(spare));
  }
  // A file system that makes inodes as it needs them has none to count.
  const int64_t spare_inodes = std::min(static_cast<int64_t>(disk.f_files / kSpareShare), kMostSpareInodes);
  if (disk.f_files > 0 && disk.f_favail < static_cast<fsfilcnt_t>(files + spare_inodes)) {
    fail(ErrorCode::kResourceExhausted,
         "the upload needs {} more files, and the daemon's disk has inodes for {}, of which {} are kept for "
         "checkpoints; delete uploads, or send shards",
         files, disk.f_favail, spare_inodes);
  }
}

}  // namespace traind
