#pragma once

#include <algorithm>
#include <string>
#include <vector>

namespace traind {

// Whether a worker that asks for a restart is stuck in a loop. `earlier` holds the reasons for the restarts since the
// work last made progress.
inline bool is_restart_loop(const std::vector<std::string>& earlier, const std::string& reason) {
  constexpr size_t kMostRestarts = 32;
  constexpr int kMostForOneReason = 2;
  return earlier.size() >= kMostRestarts || std::ranges::count(earlier, reason) >= kMostForOneReason;
}

}  // namespace traind
