#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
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
  // The data roots of the daemon that accepted the job, and whether the job may read them under any later daemon too.
  std::vector<std::string> data_roots;
  bool keeps_data_roots = false;
  // The job was asked to pause, and has not paused yet.
  bool pausing = false;
};

// A job to store, with what is recorded only when it is accepted.
struct NewJob {
  JobRecord record;
  // Empty for none.
  std::string request_id;
  // The jobs that it starts from.
  std::vector<std::string> sources;
  // The spec before its defaults were filled in.
  std::optional<v1::JobSpec> submitted;
};

// How an attempt ended.
struct Ending {
  enum Outcome {
    kFinished,
    kSuspended,
    kFailed,
    kCancelled,
    kCrashed,
    kInterrupted,
    kDiskFull,
    kOutOfReach,
    kRestarted
  };
  Outcome outcome = kFinished;
  std::string detail;
  // If it is set, the paused job goes on by itself once these bytes are free and its folders are in reach.
  int64_t room_wanted = 0;
};

// The database of jobs, attempts, history and checkpoints. Thread-safe, and reading never waits for a commit.
// Each method that writes is one transaction: on disk when it returns, and without effect if it throws.
class Store {
 public:
  using Change = std::function<void(SQLite::Database&)>;
  // An urgent write may use up the disk's reserve.
  enum class Urgency { kRoutine, kUrgent };

  // Throws kDataLoss if the file is damaged. When a full disk is in the way of opening it, or of a write that stops a
  // job or frees room, `make_room` is called, and returns whether to try again.
  explicit Store(const std::filesystem::path& path, std::function<bool()> make_room = {});
  ~Store();

  // Runs SQLite's quick_check, which reads every page.
  bool is_sound() const;

  // For the classes that keep other tables in this database. Their callbacks must not call the store.
  void write(Urgency urgency, const Change& change);
  void read(const std::function<void(SQLite::Database&)>& query) const;

  // Returns the job's sequence. An empty `request_id` is none. `sources` are the jobs that it starts from.
  int64_t insert(const JobRecord& record, const std::string& request_id = "",
                 const std::vector<std::string>& sources = {});
  // Inserts all of the jobs or none, and returns their sequences.
  std::vector<int64_t> insert_all(std::span<const NewJob> jobs);
  // NewJob::submitted. A job that was stored before schema 6, or rebuilt from its files, has none.
  std::optional<v1::JobSpec> submitted_spec(const std::string& id) const;
  std::optional<JobRecord> find(const std::string& id) const;
  // Gives the job's latest and best validations their `classes`, which everything else that is read here lacks.
  void add_class_scores(v1::Job& job) const;
  // The id of the job that this owner submitted with this request id.
  std::optional<std::string> find_request(const std::string& owner, const std::string& request_id) const;
  std::vector<std::string> ids_in_state(v1::JobState state) const;
  // All jobs' ids, sorted, including the jobs that are marked as deleted.
  std::vector<std::string> all_ids() const;
  // The paused jobs that resume automatically, and for which `available` free bytes are enough.
  std::vector<std::string> ids_with_room(int64_t available) const;
  // A job that starts from this one, and has not ended.
  std::optional<std::string> find_dependent(const std::string& id) const;
  std::map<v1::JobState, int64_t> count_by_state() const;
  // The jobs that have the filter's labels, owner and state and a sequence below `before`, newest first, until there
  // are `limit` or they take `max_bytes`. The page token is the last one's sequence, if more follow.
  v1::ListJobsResponse list(const v1::ListJobsRequest& filter, int64_t before, int limit, size_t max_bytes) const;

  // Buffers steps in memory. history() shows them at once, and they reach the disk with the next write of the job.
  void buffer_steps(const std::string& id, const google::protobuf::RepeatedPtrField<v1::StepRecord>& steps);
  // Writes the job, and adds its latest validation to the history.
  void save(const v1::Job& job);
  // Like save(), but first makes `validation` the job's latest. Its `classes` go to the database, and not into `job`.
  void save_validation(v1::Job& job, const v1::Validation& validation);
  // At most `limit` steps after `after_step`. The page token is the last one's number, if more follow.
  v1::History history(const std::string& id, int32_t after_step, int limit) const;
  // At most `points` steps and as many validations, evenly spaced and ending with the latest.
  v1::History sampled_history(const std::string& id, int points) const;

  // begin_attempt() rewinds `job` and its history to its latest checkpoint. So do end_attempt() and change_state(),
  // unless the job has ended.
  void begin_attempt(v1::Job& job);
  void end_attempt(v1::Job& job, const Ending& ending);
  // Writes a state that a user asked for. Earlier crashes no longer count against the job.
  void change_state(v1::Job& job);
  void set_pausing(const std::string& id, bool pausing);
  // Ending::detail of each attempt that ended with `outcome` and started from the latest checkpoint, or from step 0 if
  // there is none.
  std::vector<std::string> endings_since_checkpoint(const std::string& id, Ending::Outcome outcome) const;

  // Hides the job at once, however long its history is.
  void mark_deleted(const std::string& id);
  std::vector<std::string> deleted_ids() const;
  // Removes a marked job's rows, in several short transactions.
  void purge(const std::string& id);

  // With `is_best`, earlier checkpoints with a higher score leave the ranking: they were scored by another rule.
  void add_checkpoint(const std::string& id, const v1::Checkpoint& checkpoint, const std::string& manifest_xxh3,
                      bool is_best = false);
  // The steps of the validated checkpoints, best first by validation.metric. The first is the job's best_validation.
  std::vector<int32_t> ranked_steps(const std::string& id) const;
  // The checksum of a checkpoint's manifest. Empty if none was recorded.
  std::string manifest_xxh3(const std::string& id, int32_t step) const;
  void remove_checkpoints(const std::string& id, const std::vector<int32_t>& steps);
  // Oldest first.
  std::vector<v1::Checkpoint> checkpoints(const std::string& id) const;

 private:
  void open(const std::filesystem::path& path);
  // Commits the buffered steps, then `change`, then the job as `change` left it.
  void write_job(const v1::Job& job, Urgency urgency, const Change& change);
  std::vector<v1::StepRecord> buffered_steps(const std::string& id) const;

  const std::function<bool()> make_room_;
  std::mutex writer_mutex_;
  std::unique_ptr<SQLite::Database> writer_;
  mutable std::mutex reader_mutex_;
  std::unique_ptr<SQLite::Database> reader_;
  // A page of history takes milliseconds, which no status should wait for.
  mutable std::mutex history_mutex_;
  std::unique_ptr<SQLite::Database> history_reader_;
  // One job's steps are buffered and written by one thread at a time.
  mutable std::mutex buffer_mutex_;
  std::map<std::string, std::vector<v1::StepRecord>> buffers_;
};

}  // namespace traind
