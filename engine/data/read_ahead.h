#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <vector>

#include "engine/data/dataset.h"

namespace traind {

// Fetches a remote set's samples into memory before they are read, many at a time, and neighbours with one request. The
// readers take numbered turns, roughly in order. A sample that finds no room is left for its reader to fetch, so no
// byte is fetched twice for one read. Thread-safe.
class ReadAhead {
 public:
  struct Size {
    // With the threads and their connections.
    int64_t total_bytes() const;

    int requests = 1;
    // How many turns before its first reader a run is fetched, and the most that its last reader comes after its first.
    int64_t lead = 1;
    int64_t span = 0;
    // The most that is held.
    int64_t bytes = 0;
  };

  struct Read {
    int64_t index;
    // Only the reads of one run share requests.
    int64_t run;
  };
  using ReadsOf = std::function<std::vector<Read>(int64_t turn)>;

  // Nothing is fetched before allow() is called. `dataset` must have a source, and outlive it.
  ReadAhead(const Dataset& dataset, const Size& size, int64_t first_turn, ReadsOf reads_of);
  ~ReadAhead();

  // Lets the turns before `end` be fetched and taken.
  void allow(int64_t end);
  // Calls `read` once the turn's samples have arrived, and then lets them go. Throws what a fetch that it waited for
  // threw, if the store was away. Does nothing after stop().
  void take(int64_t turn, const std::function<void()>& read);
  void stop();

 private:
  struct Fetch;
  struct Need {
    int64_t index;
    int64_t turn;
  };

  // These need the lock.
  void look_ahead();
  void cut_into_fetches(std::vector<Need> needs);
  bool can_settle_first() const;
  void release(int64_t turn);

  void work();

  const Dataset& dataset_;
  const Size size_;
  const ReadsOf reads_of_;

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable has_arrived_;
  // The latest turn that a reader has come for, the first that has not been looked at, and the first that is not
  // allowed.
  int64_t wanted_;
  int64_t unseen_;
  int64_t end_;
  // The runs that have no fetches yet, in the order of their first turns, and what each must give.
  std::deque<int64_t> runs_;
  std::unordered_map<int64_t, std::vector<Need>> needs_;
  // By first turn: the fetches that have not begun. By turn: all that it reads from.
  std::multimap<int64_t, std::shared_ptr<Fetch>> waiting_;
  std::multimap<int64_t, std::shared_ptr<Fetch>> fetches_;
  int64_t held_bytes_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace traind
