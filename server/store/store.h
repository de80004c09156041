#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "traind/v1/job_service.pb.h"

namespace SQLite {
class Database;
}

namespace traind {

struct JobRecord {
  // Grows with each accepted job.
  int64_t sequence = 0;
  v1::Job job;
  // Folders that it may read beside the daemon's own data roots.
  std::vector<std::string> data_roots;
};

// How an attempt ended.
struct Ending {
  enum Outcome { kFinished, kSuspended, kFailed, kCancelled, kCrashed, kInterrupted };
  Outcome outcome = kFinished;
  std::string detail;
};

// The database of jobs, attempts, history and checkpoints. Thread-safe, and reading never waits for a commit.
// Each method that writes is one transaction: on disk when it returns, and without effect if it throws.
class Store {
 public:
  explicit Store(const std::filesystem::path& path);
  ~Store();

  // Returns the job's sequence. An empty `request_id` is none.
  int64_t insert(const v1::Job& job, const std::string& request_id, const std::vector<std::string>& data_roots);
  std::optional<JobRecord> find(const std::string& id) const;
  // The id of the job that was inserted with this request id.
  std::optional<std::string> find_request(const std::string& request_id) const;
  std::vector<std::string> ids_in_state(v1::JobState state) const;
  std::map<v1::JobState, int64_t> count_by_state() const;
  // Visits the jobs that have all of `labels` and a sequence below `before`, newest first, while `visit` returns true.
  // `visit` must be quick and must not use the store.
  void scan(const google::protobuf::Map<std::string, std::string>& labels, int64_t before,
            const std::function<bool(int64_t sequence, v1::Job job)>& visit) const;

  // history() shows these at once. They reach the disk with the next write that takes the job.
  void buffer_steps(const std::string& id, const google::protobuf::RepeatedPtrField<v1::StepRecord>& steps);
  // Writes the job, and adds its latest validation to the history.
  void save(const v1::Job& job);
  // At most `limit` steps after `after_step`. The page token is the last one's number, if more follow.
  v1::History history(const std::string& id, int32_t after_step, int limit) const;

  void begin_attempt(const v1::Job& job, int32_t from_step);
  // If `job` is queued again, it and its history are taken back to its latest checkpoint.
  void end_attempt(v1::Job& job, const Ending& ending);
  // How many attempts started from the latest checkpoint (or from nothing, if there is none) and crashed.
  int crashes_since_checkpoint(const std::string& id) const;

  void add_checkpoint(const std::string& id, const v1::Checkpoint& checkpoint);
  void remove_checkpoints(const std::string& id, const std::vector<int32_t>& steps);
  // Oldest first.
  std::vector<v1::Checkpoint> checkpoints(const std::string& id) const;

 private:
  using Change = std::function<void(SQLite::Database&)>;

  void write(const Change& change);
  // Commits the buffered steps, then `change`, then the job as `change` left it.
  void write_job(const v1::Job& job, const Change& change);
  std::vector<v1::StepRecord> buffered_steps(const std::string& id) const;

  std::mutex writer_mutex_;
  std::unique_ptr<SQLite::Database> writer_;
  mutable std::mutex reader_mutex_;
  std::unique_ptr<SQLite::Database> reader_;
  // One job's steps are buffered and written by one thread at a time.
  mutable std::mutex buffer_mutex_;
  std::map<std::string, std::vector<v1::StepRecord>> buffers_;
};

}  // namespace traind
