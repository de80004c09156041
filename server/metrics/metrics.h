#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/cache_counts.h"
#include "traind/v1/job.pb.h"

namespace traind {

// What /metrics shows. Thread-safe, and no call waits for the disk.
class Metrics {
 public:
  using Clock = std::chrono::system_clock;

  // How long a job's series outlive its worker, so that a scrape sees their last values.
  static constexpr std::chrono::seconds kLinger{15};

  // What a job's series show beside the job itself.
  struct Extras {
    double data_wait_seconds = 0;
    // When the latest checkpoint was made, or else when the worker started.
    Clock::time_point saved_time;
    int32_t wrong_kernels = 0;
  };

  Metrics();
  ~Metrics();

  // Replaces the job's series. Unless it is running, they go away after kLinger.
  void observe_job(const v1::Job& job, const Extras& extras);
  void count_worker_crash();
  void count_checkpoint_failure();
  void count_preemption();
  // `result` is "delivered", "failed" or "abandoned".
  void count_deliveries(const std::string& webhook, const std::string& result, int64_t count);
  void observe_pending_deliveries(const std::string& webhook, int64_t count);
  // `code` is a status code's name.
  void observe_call(const std::string& method, const std::string& code, std::chrono::duration<double> duration);

  // Prometheus's text format.
  std::string render(const std::vector<v1::Device>& devices, const std::map<v1::JobState, int64_t>& job_counts,
                     Clock::time_point now = Clock::now()) const;
  // The same for the cache, whose entries take `bytes`.
  static std::string render_cache(int64_t limit_bytes, const PerCacheKind<int64_t>& bytes, const CacheCounts& counts);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace traind
