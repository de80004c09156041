#pragma once

#include <chrono>
#include <cstdint>

#include "server/store/state_folder.h"
#include "server/store/store.h"

namespace traind {

// Keeps one call's uploads out of the room that checkpoints need: a twentieth of the disk, between 256 MiB and 4 GiB,
// and what the running jobs have yet to write.
class DiskRoom {
 public:
  DiskRoom(const StateFolder& folder, const Store& store) : folder_(folder), store_(store) {}

  // Throws kResourceExhausted unless so many more bytes, in so many more files, leave that room.
  void require(int64_t bytes, int64_t files = 1);

 private:
  const StateFolder& folder_;
  const Store& store_;
  int64_t checkpoint_bytes_ = 0;
  std::chrono::steady_clock::time_point valid_until_;
};

}  // namespace traind
