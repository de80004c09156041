#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <future>
#include <vector>

namespace traind {

// Calls `work` with each index, on this thread and others, and `on_progress` on this one alone. After an exception no
// further index is started, and it is thrown here.
inline void for_each_index(int64_t count, int threads, const std::function<void(int64_t)>& work,
                           const std::function<void(int64_t)>& on_progress = {}) {
  std::atomic<int64_t> next = 0;
  std::atomic<int64_t> done = 0;
  const auto take_turns = [&](bool reports) {
    try {
      for (int64_t index = next++; index < count; index = next++) {
        work(index);
        ++done;
        if (reports && on_progress) on_progress(done);
      }
    } catch (...) {
      next = count;
      throw;
    }
  };
  std::vector<std::future<void>> others;
  for (int i = 1; i < threads; ++i) others.push_back(std::async(std::launch::async, take_turns, false));
  take_turns(true);
  for (std::future<void>& other : others) other.get();
}

}  // namespace traind
