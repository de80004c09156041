#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>

namespace traind {

// A counting semaphore with a cancellable wait, which limits how many calls run a worker at a time. Thread-safe.
class Turns {
  struct GiveBack {
    void operator()(Turns* turns) const {
      const std::lock_guard lock(turns->mutex_);
      ++turns->free_;
      turns->freed_.notify_one();
    }
  };

 public:
  using Turn = std::unique_ptr<Turns, GiveBack>;

  explicit Turns(int count) : free_(count) {}

  // `check_wanted` is called several times a second, and ends the wait by throwing.
  Turn take(const std::function<void()>& check_wanted) {
    std::unique_lock lock(mutex_);
    do {
      check_wanted();
    } while (!freed_.wait_for(lock, std::chrono::milliseconds(100), [&] { return free_ > 0; }));
    --free_;
    return Turn(this);
  }

 private:
  std::mutex mutex_;
  std::condition_variable freed_;
  int free_;
};

}  // namespace traind
