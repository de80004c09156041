#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "engine/runtime/allocator.h"
#include "worker/link/reporter.h"

namespace traind {

// Reports from a thread of its own, several times a second, so that training never waits for its reader.
// For one training thread. The reporter must outlive it.
class Telemetry {
 public:
  struct Step {
    int32_t step;
    double loss;
    double lr;
    double elapsed_seconds;
    int32_t phase;
    int64_t allocated_bytes;
    int64_t cached_bytes;
  };
  struct Status {
    int32_t epoch = 0;
    int32_t phase = 0;
    double samples_per_second = 0;
    double eta_seconds = 0;
    double data_wait_seconds = 0;
    int32_t skipped_samples = 0;
    int32_t cache_releases = 0;
    int32_t wrong_kernels = 0;
    std::string waiting_reason;
  };

  Telemetry(Reporter& reporter, Status status);
  // Returns once everything has been sent.
  ~Telemetry();

  // Reports its counts from now on. It must outlive this.
  void watch(const Allocator& allocator);
  // Allocates nothing while the reader keeps up.
  void record(const Step& step, const Status& status);
  // For all reports from now on.
  void set_data_wait(const std::optional<v1::DataWait>& wait);
  // Queues a report of this moment.
  void report(const Status& status);
  // Queues what has been recorded, and then the message. Any thread may call this.
  void send(internal::WorkerMessage message);

 private:
  void queue_progress();
  void run();

  Reporter& reporter_;
  std::mutex mutex_;
  const Allocator* allocator_ = nullptr;
  std::condition_variable queued_;
  std::vector<Step> steps_;
  Status status_;
  std::optional<v1::DataWait> data_wait_;
  std::deque<internal::WorkerMessage> queue_;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace traind
