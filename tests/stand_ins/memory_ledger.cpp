#include "tests/stand_ins/memory_ledger.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "tests/stand_ins/calls.h"
#include "tests/stand_ins/settings.h"

namespace traind::stand_ins {
namespace {

// One process at a time reads or changes a GPU's shares.
File lock_shares(const std::filesystem::path& shares) {
  File lock = File::open(shares.string() + ".lock", O_RDWR | O_CREAT);
  TEMP_FAILURE_RETRY(::flock(lock.descriptor(), LOCK_EX));
  return lock;
}

int64_t unclaimed_bytes(const std::filesystem::path& shares) {
  int64_t left = kDeviceBytes - setting("foreign", 0);
  for (const auto& share : std::filesystem::directory_iterator(shares)) {
    if (::flock(File::open(share, O_RDONLY).descriptor(), LOCK_EX | LOCK_NB) == 0) {
      std::filesystem::remove(share);  // Its process has ended.
    } else {
      left -= static_cast<int64_t>(share.file_size());
    }
  }
  return std::max<int64_t>(left, 0);
}

}  // namespace

MemoryLedger::MemoryLedger(const std::string& gpu) : folder_(folder() / gpu) {
  std::filesystem::create_directories(folder_);
  const File lock = lock_shares(folder_);
  own_ = File::open(folder_ / std::to_string(getpid()), O_RDWR | O_CREAT | O_TRUNC);
  ::flock(own_.descriptor(), LOCK_EX);
}

int64_t MemoryLedger::free_bytes() const {
  const File lock = lock_shares(folder_);
  return unclaimed_bytes(folder_);
}

void MemoryLedger::take(int64_t bytes) {
  const File lock = lock_shares(folder_);
  if (bytes > unclaimed_bytes(folder_)) throw Failure(Cause::kNoMemory, "the GPU is full");
  bytes_ += bytes;
  std::filesystem::resize_file(own_.path(), bytes_);
}

}  // namespace traind::stand_ins
