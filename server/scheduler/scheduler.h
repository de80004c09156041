#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <future>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "server/scheduler/attempt.h"
#include "server/scheduler/queue.h"
#include "server/store/sources.h"

namespace traind {

// Takes accepted jobs to their end: queues them, runs an Attempt for each on a thread of its own, and knows the
// present state of every job. Thread-safe. Each change is committed before it shows; if that fails, nothing changes.
class Scheduler {
 public:
  struct Options {
    std::vector<v1::Device> devices;
    // What the GPUs' jobs may hold together in host memory.
    int64_t host_bytes = 0;
    int jobs_per_device = 1;
    // Whether the launcher trains elsewhere, on devices like these.
    bool uses_cluster = false;
    std::vector<std::string> data_roots;
    // For a private daemon, which acts for the owner of the state directory: a job may read the data roots that it was
    // accepted with, and one that is accepted here may under any later daemon too.
    bool jobs_keep_data_roots = false;
    size_t max_queued_jobs = 10'000;
    // How long a suspended worker has to write its checkpoint.
    std::chrono::milliseconds suspend_timeout = std::chrono::seconds(20);
    // How long borrow() waits for running jobs, which may last days.
    std::chrono::milliseconds loan_timeout = std::chrono::seconds(60);
    // How long a new checkpoint waits for its job's folder, before that is made anew.
    std::chrono::milliseconds folder_timeout = std::chrono::minutes(10);
  };

  struct Snapshot {
    v1::Job job;
    // It has ended and its worker has gone, so neither it nor its log will change again.
    bool settled = false;
    uint64_t revision = 0;
  };

  // Gives its bytes back when it is destroyed.
  using Borrowed = std::shared_ptr<const Queue::Loan>;

  // Recovers from the last daemon's end, and queues the waiting jobs. Nothing runs before start().
  Scheduler(const Facilities& facilities, Options options);
  ~Scheduler() { stop(); }

  void start();
  // Suspends the running jobs, kills the workers that do not stop in time, and queues the jobs again.
  void stop();

  // Throws if the queue is full.
  void check_room() const;
  // Makes a job of the plan, unless one was made for `request_id` before. Returns its id. The job takes over the
  // folder of `sources`. Refuses a job that has more ranks than could ever run here.
  std::string submit(const v1::Plan& plan, const std::string& request_id, const Sources& sources);
  // These three are harmless for a job that is already where they would take it. A running job's worker goes later.
  void pause(const std::string& id);
  void resume(const std::string& id);
  void cancel(const std::string& id);
  void remove(const std::string& id);
  void warn(const std::string& id, const std::string& warning);

  // Waits until the loan fits beside the running jobs. `check_wanted` is called several times a second, and ends the
  // wait by throwing.
  Borrowed borrow(const Queue::Loan& loan, const std::function<void()>& check_wanted);
  // These two are as in Queue. The first does not wait, and gives null if there is no room.
  Borrowed borrow_for_planning(const std::string& device, int64_t bytes);
  int64_t most_for_planning(const std::string& device) const;
  std::chrono::milliseconds loan_timeout() const { return options_.loan_timeout; }

  // Throws kNotFound for an unknown id.
  Snapshot snapshot(const std::string& id) const;
  // Brings jobs that were just read from the store up to date, as snapshot() would, mostly without reading it again.
  void refresh(google::protobuf::RepeatedPtrField<v1::Job>& stored) const;
  // What the job's workers may read.
  std::vector<std::string> data_roots(const std::string& id) const;
  // Whether the job may have changed since `seen`, after waiting at most `timeout` for that.
  bool wait_for_change(const Snapshot& seen, std::chrono::milliseconds timeout) const;
  std::vector<v1::Device> devices() const;

 private:
  struct Running {
    std::shared_ptr<Attempt> attempt;
    uint64_t revision = 0;
  };

  // Resumes the jobs that a full disk or a missing folder paused, once that has passed.
  void watch_disk(const std::stop_token& stop);
  void run(const std::string& id, int64_t sequence, Attempt& attempt);
  Borrowed as_borrowed(const Queue::Loan& loan);

  // These need the mutex.
  JobRecord load(const std::string& id) const;
  void enqueue(const v1::Job& job, int64_t sequence);
  void explain_wait(v1::Job& queued) const;
  void change_state(JobRecord record);
  void dispatch();
  void start_attempt(const Queue::Placement& placement);
  std::vector<std::string> roots_of(const JobRecord& record) const;
  uint64_t revision_of(const std::string& id) const;

  const Facilities facilities_;
  const Options options_;

  // Taken before an Attempt's own.
  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  Queue queue_;
  bool dispatching_ = false;
  std::map<std::string, Running> running_;
  // Jobs whose end could not be written to the store.
  std::map<std::string, v1::Job> unrecorded_;
  std::list<std::future<void>> threads_;
  // Progress wakes only a running job's watchers. All other jobs share one revision.
  uint64_t last_revision_ = 0;
  uint64_t queue_revision_ = 0;
  std::jthread disk_watcher_;
};

}  // namespace traind
