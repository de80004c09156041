#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "engine/runtime/allocator.h"
#include "worker/reporter.h"

namespace traind {

// Reports from a thread of its own, several times a second, so that training never waits for its reader.
// For one training thread. Both arguments must outlive it.
class Telemetry {
 public:
  struct Step {
    int32_t step;
    double loss;
    double lr;
    double elapsed_seconds;
  };
  struct Status {
    int32_t epoch = 0;
    int32_t phase = 0;
    double samples_per_second = 0;
    double eta_seconds = 0;
    double data_wait_seconds = 0;
    int32_t skipped_samples = 0;
    int32_t cache_releases = 0;
  };

  Telemetry(Reporter& reporter, const Allocator& allocator, const Status& status);
  // Returns once everything has been sent.
  ~Telemetry();

  // Allocates nothing while the reader keeps up.
  void record(const Step& step, const Status& status);
  // Queues a report of this moment, and then the message if there is one.
  void report(const Status& status, internal::WorkerMessage message = {});

 private:
  void queue_progress();
  void run();

  Reporter& reporter_;
  const Allocator& allocator_;
  std::mutex mutex_;
  std::condition_variable queued_;
  std::vector<Step> steps_;
  Status status_;
  std::deque<internal::WorkerMessage> queue_;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace traind
