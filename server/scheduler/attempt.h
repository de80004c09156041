#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "server/launcher/launcher.h"
#include "server/metrics/metrics.h"
#include "server/store/checkpoints.h"
#include "server/store/job_log.h"
#include "server/store/state_folder.h"
#include "server/store/store.h"

namespace traind {

// References to the parts of the daemon that run a job. Those parts must outlive every holder of this struct.
struct Components {
  const StateFolder& folder;
  Store& store;
  Checkpoints& checkpoints;
  Launcher& launcher;
  Metrics& metrics;
};

// One run of a job, by a worker or by several ranks. While an Attempt exists, nothing else changes its job. One thread
// calls run() and then conclude(); the other methods are thread-safe.
class Attempt {
 public:
  // `devices` are by rank. `folder_timeout` is how long a new checkpoint waits for a missing job folder. `on_change` is
  // called from run(), with no lock held.
  Attempt(const Components& components, v1::Job job, std::vector<v1::Device> devices,
          std::vector<std::string> data_roots, std::chrono::milliseconds folder_timeout,
          std::function<void()> on_change);

  // Trains from the latest checkpoint, and returns once the worker has gone. An error becomes a failed ending.
  Ending run();
  // Commits what the ending leads to: the job is queued again, is paused, or has ended.
  // Returns false if that could not be written; job() then says that it has failed, and why.
  bool conclude(Ending ending);

  v1::Job job() const;
  // What run() could not read, if it ended because a bucket's store stayed away. Only for the thread that ran it.
  const std::string& unreached_path() const { return unreached_path_; }
  // Commits the request to pause, and has the worker checkpoint and stop. If the request is withdrawn before the
  // attempt ends, the job is queued again instead.
  void set_pausing(bool pausing);
  void warn(const std::string& warning);
  // Commits the cancellation, then kills the worker. If this throws, the job runs on.
  void cancel();
  // Asks the worker to checkpoint and stop. A crash after this does not count towards the job's limit on crashes.
  void suspend();
  // Like suspend(), but urgent, and for the sake of the job `id`. It is counted if the job is then queued again.
  void preempt(const std::string& id, int32_t priority);
  void kill();

 private:
  using Clock = std::chrono::steady_clock;

  Ending supervise();
  Ending ending_of(const internal::Failure& failure);
  // The free bytes at which a job that met a full disk is worth another attempt.
  int64_t room_wanted() const;
  // False if the attempt was stopped before it began.
  bool start_worker();
  std::vector<internal::DaemonMessage> tasks() const;
  void apply(const internal::Progress& progress);
  // Records what any rank may report: its node, its memory, and what it waits for.
  void note_rank(const internal::WorkerMessage& message);
  void apply(const v1::Validation& validation);
  void apply(const v1::Plan& plan);
  void publish(const internal::StagedCheckpoint& staged);
  // Waits for the job's folder, unless the attempt is cancelled or killed.
  void publish_when_in_reach(const internal::StagedCheckpoint& staged);
  void stop_awaiting_folder();
  // Copies the job's best validation from the store. The caller holds the mutex.
  void read_best_validation();
  // Runs `change` on the job unless it was cancelled, commits if asked to or due, and tells observers.
  void update(bool commit, const std::function<void()>& change);
  void decide(const Ending& ending);
  // Shows why the worker is stopping or waiting, if it is. The caller holds the mutex.
  void show_reason();
  // Writes a line to the job's log and to the daemon's.
  void note(const std::string& line);

  const Components components_;
  const std::string id_;
  const std::vector<v1::Device> devices_;
  const std::vector<std::string> data_roots_;
  const std::chrono::milliseconds folder_timeout_;
  const std::filesystem::path staging_;
  const std::function<void()> on_change_;

  // The checkpoint that this attempt starts from. Only run() uses it.
  std::optional<v1::Checkpoint> start_;
  std::string unreached_path_;

  mutable std::mutex mutex_;
  v1::Job job_;
  Metrics::Extras extras_;
  Clock::time_point commit_time_;
  std::map<int, std::string> waiting_reasons_;  // By rank.
  std::map<int, v1::DataWait> data_waits_;      // By rank.
  bool suspending_ = false;
  bool pausing_ = false;
  bool is_killed_ = false;
  // "preempted by job ID, of priority N", once it has been.
  std::string preemption_;
  // Only run() sets `log_` and `worker_`, and it does so under the mutex.
  std::unique_ptr<JobLog> log_;
  std::unique_ptr<Worker> worker_;
};

// Names a folder of the state directory that the job's next attempt needs and that cannot be opened, if there is one.
std::optional<std::string> find_missing_folder(const Components& components, const v1::Job& job);

// Throws "job ID has already failed" and the like.
[[noreturn]] void refuse_ended(const v1::Job& job);

}  // namespace traind
