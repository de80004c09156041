#pragma once

#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

namespace traind::stand_ins {

struct Access {
  const void* start;
  int64_t bytes;  // A compiled kernel's extents are unknown, so each of its pointers counts as one byte.
  bool writes;
};

// A kernel or a copy.
struct Work {
  std::string name;
  std::vector<Access> accesses;
  std::function<void()> run;
  double seconds = 0;  // On the device's clock, which is the same in every run.
  bool is_kernel = false;
};

// A vector clock: by stream, how much of its work comes before some point.
using Clock = std::map<int, int64_t>;

// One GPU's queues. Work runs as late as it may, when the host waits for it. Two pieces of work that share memory, and
// that no event or wait has ordered, are a race whichever runs first. A race or a fault spoils the context for good.
class Streams {
 public:
  // Returns the point just after the work.
  Clock push(int stream, Work work);

  // The stream's later work comes after `point`.
  void hold(int stream, const Clock& point);

  // Runs all that comes before `point`. Unlike wait(), this tells the host nothing, so it orders no later work.
  void run_until(const Clock& point);
  void wait(const Clock& point);
  void wait_for_all();

  bool host_has_seen(const Clock& point) const;
  double now() const { return now_; }

  // Throws kLostContext if the context is spoilt.
  void check() const;

 private:
  struct Queued {
    Work work;
    Clock after;
  };

  struct Use {
    int64_t position;
    std::string name;
    Access access;
  };

  struct Queue {
    std::deque<Queued> waiting;
    int64_t done = 0;
    Clock end;
    std::deque<Use> uses;  // Of the work that the host has not waited for.
  };

  void find_races(int stream, const Work& work);
  void run(const Work& work);

  std::map<int, Queue> queues_;
  Clock host_;
  double now_ = 0;
  std::string fault_;
};

}  // namespace traind::stand_ins
