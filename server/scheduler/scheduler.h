#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <future>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "server/scheduler/attempt.h"
#include "server/scheduler/queue.h"
#include "server/scheduler/store_watch.h"
#include "server/scheduler/submission.h"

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
    // Set for a private daemon, which acts for the owner of the state directory. Every job may then read the data roots
    // that it was accepted with, and a job that is accepted here keeps its roots under any later daemon.
    bool jobs_keep_data_roots = false;
    size_t max_queued_jobs = 10'000;
    // How long a suspended worker has to write its checkpoint.
    std::chrono::milliseconds suspend_timeout = std::chrono::seconds(20);
    // How long reserve() waits for running jobs, which may last days.
    std::chrono::milliseconds reservation_timeout = std::chrono::seconds(60);
    // How long a new checkpoint waits for its job's missing folder, before the folder is created again.
    std::chrono::milliseconds folder_timeout = std::chrono::minutes(10);
    // Called once a job's end has been committed. It must neither block nor call the scheduler.
    std::function<void(const v1::Job&)> on_end = [](const v1::Job&) {};
  };

  struct Snapshot {
    v1::Job job;
    // True if the job has ended and its worker has exited, so neither the job nor its log will change again.
    bool settled = false;
    uint64_t revision = 0;
  };

  // A reservation that is released when its last copy is destroyed. The scheduler must outlive it.
  using Reserved = std::shared_ptr<const Queue::Reservation>;

  // Recovers from the last daemon's end, and queues the waiting jobs. Nothing runs before start().
  Scheduler(const Components& components, Options options);
  ~Scheduler() { stop(); }

  void start();
  // Suspends the running jobs, kills the workers that do not stop in time, and queues the jobs again.
  void stop();

  // Throws if the queue has no room for this many jobs.
  void check_room(size_t jobs = 1) const;
  // Makes a job of each submission, or of none, and returns their ids. If jobs were made for their request ids before,
  // it returns those instead. Refuses a job that has more ranks than could ever run here.
  std::vector<std::string> submit(std::span<const Submission> submissions);
  // pause(), resume() and cancel() are idempotent. They return without waiting for a running job's worker to exit.
  void pause(const std::string& id);
  void resume(const std::string& id);
  void cancel(const std::string& id);
  void remove(const std::string& id);
  void warn(const std::string& id, const std::string& warning);

  // Waits until the memory fits beside the running jobs, and reserves it. `check_wanted` is called several times a
  // second, and ends the wait by throwing.
  Reserved reserve(const Queue::Reservation& reservation, const std::function<void()>& check_wanted);
  // See the methods of the same names in Queue. reserve_for_planning() does not wait, and returns null without room.
  Reserved reserve_for_planning(const std::string& device, int64_t bytes);
  int64_t most_for_planning(const std::string& device) const;
  std::chrono::milliseconds reservation_timeout() const { return options_.reservation_timeout; }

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

  // Resumes the jobs that a full disk, a missing folder or an absent store paused, once that is over.
  void watch_disk(const std::stop_token& stop);
  void run(const std::string& id, int64_t sequence, int64_t turn, Attempt& attempt);
  Reserved as_reserved(const Queue::Reservation& reservation);

  // The caller of each method below holds the mutex.
  JobRecord load(const std::string& id) const;
  void enqueue(const v1::Job& job, int64_t sequence, int64_t turn = 0);
  void explain_wait(v1::Job& queued) const;
  void change_state(JobRecord record);
  void dispatch();
  void preempt_victims();
  void save_given_turns();
  void start_attempt(const Queue::Placement& placement);
  std::vector<std::string> roots_of(const JobRecord& record) const;
  uint64_t revision_of(const std::string& id) const;

  const Components components_;
  const Options options_;

  // Lock order: this mutex, then an Attempt's.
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
  StoreWatch stores_{components_.launcher, options_.devices.empty() ? v1::Device() : options_.devices.front()};
  std::jthread disk_watcher_;
};

}  // namespace traind
