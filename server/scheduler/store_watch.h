#pragma once

#include <atomic>
#include <chrono>
#include <future>
#include <map>
#include <string>

#include "server/launcher/launcher.h"

namespace traind {

// Finds out when the store that paused a job is back. The daemon reads no bucket, so a worker asks, less and less often
// and for one path at a time. A new daemon knows of no such job, so it just tries each. For one thread at a time.
class StoreWatch {
 public:
  // `launcher` must outlive this.
  StoreWatch(Launcher& launcher, v1::Device device) : launcher_(launcher), device_(std::move(device)) {}
  ~StoreWatch() { is_stopping_ = true; }

  // `path` is what the job's last attempt could not read. It is empty if that ended in another way.
  void note(const std::string& job_id, const std::string& path);
  // Does not wait, and is to be called every few seconds.
  bool is_waiting(const std::string& job_id);

 private:
  using Clock = std::chrono::steady_clock;
  struct Wait {
    std::string path;
    Clock::time_point start = Clock::now();
    Clock::time_point next_try = start;
  };

  bool reaches(const std::string& path) const;

  Launcher& launcher_;
  const v1::Device device_;
  // By job.
  std::map<std::string, Wait> waits_;
  std::atomic<bool> is_stopping_ = false;
  std::string asked_path_;
  std::future<bool> answer_;
};

}  // namespace traind
