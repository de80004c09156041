#include "server/store/store.h"

#include <SQLiteCpp/Transaction.h>
#include <sqlite3.h>

#include <array>

#include "base/host.h"
#include "proto/job_state.h"
#include "server/store/class_scores.h"
#include "server/store/deliveries.h"
#include "server/store/schema.h"
#include "server/store/statement.h"

namespace traind {
namespace {

// With a WAL, only another program, such as a back-up, can make the daemon wait. On a shared file system, its readers
// and its writer also wait for each other, and so for a server that may be restarting.
constexpr int kBusyMilliseconds = 5000;
constexpr int kBusyMillisecondsIfShared = 300'000;
constexpr std::array kOutcomeNames{"finished",    "suspended", "failed",       "cancelled", "crashed",
                                   "interrupted", "disk full", "out of reach", "restarted"};
// In the column of states: the job is gone, but for the rows and files that purge() has yet to remove.
constexpr int kDeleted = -1;
constexpr int kStepsPerPurge = 20'000;

// Selects from the validated checkpoints of the job that the SQL `id` names, best first. The earlier one wins a tie.
std::string ranking(const std::string& id) {
  return "FROM checkpoints WHERE job_id = " + id + " AND merit IS NOT NULL ORDER BY merit DESC, step";
}

// Whatever the stored job says of its best validation, the index of checkpoints decides.
const std::string kJobColumns = "job, (SELECT checkpoint " + ranking("id") + " LIMIT 1)";

v1::Job decode_job(const std::string& stored, const std::string& best_checkpoint) {
  auto job = decode<v1::Job>(stored);
  job.clear_best_validation();
  if (!best_checkpoint.empty()) *job.mutable_best_validation() = decode<v1::Checkpoint>(best_checkpoint).validation();
  return job;
}

std::vector<std::string> texts(Statement&& rows) {
  std::vector<std::string> found;
  while (rows.next()) found.push_back(rows[0].getString());
  return found;
}

bool is_disk_full(const SQLite::Exception& error) {
  return error.getErrorCode() == SQLITE_FULL || error.getExtendedErrorCode() == SQLITE_IOERR_SHMSIZE;
}

int32_t latest_checkpoint_step(SQLite::Database& database, const std::string& id) {
  Statement latest(database, "SELECT coalesce(max(step), 0) FROM checkpoints WHERE job_id = ?", id);
  latest.next();
  return latest[0].getInt();
}

void rewind(SQLite::Database& database, v1::Job& job) {
  const int32_t step = latest_checkpoint_step(database, job.id());
  for (const char* table : {"steps", "validations", "class_scores"}) {
    Statement(database, fmt::format("DELETE FROM {} WHERE job_id = ? AND step > ?", table)).run(job.id(), step);
  }
  job.clear_validation();
  Statement validated(database, "SELECT validation FROM validations WHERE job_id = ? ORDER BY step DESC", job.id());
  if (validated.next()) *job.mutable_validation() = validated.message<v1::Validation>(0);
  if (job.step() == step) return;

  job.set_step(step);
  job.clear_epoch();  // The next worker reports the epoch and the phase.
  job.clear_phase();
  Statement last(database, "SELECT loss, lr FROM steps WHERE job_id = ? AND step = ?", job.id(), step);
  const bool found = last.next();
  job.set_loss(found ? last[0].getDouble() : 0);
  job.set_lr(found ? last[1].getDouble() : 0);
}

int64_t insert_job(SQLite::Database& database, const NewJob& added) {
  const JobRecord& record = added.record;
  const v1::Job& job = record.job;
  Statement(database, "INSERT INTO jobs (id, owner, state, job, keeps_data_roots) VALUES (?, ?, ?, ?, ?)")
      .run(job.id(), job.owner(), int{job.state()}, job, int{record.keeps_data_roots});
  const int64_t sequence = database.getLastInsertRowid();
  if (!added.request_id.empty()) {
    Statement(database, "INSERT INTO requests VALUES (?, ?, ?)").run(job.owner(), added.request_id, job.id());
  }
  Statement add_label(database, "INSERT INTO labels VALUES (?, ?, ?)");
  for (const auto& [key, value] : job.spec().labels()) add_label.run(job.id(), key, value);
  Statement add_root(database, "INSERT OR IGNORE INTO data_roots VALUES (?, ?)");
  for (const std::string& root : record.data_roots) add_root.run(job.id(), root);
  Statement add_source(database, "INSERT OR IGNORE INTO sources VALUES (?, ?)");
  for (const std::string& source : added.sources) add_source.run(job.id(), source);
  if (added.submitted) Statement(database, "INSERT INTO submitted_specs VALUES (?, ?)").run(job.id(), *added.submitted);
  return sequence;
}

// For a job that has no worker any more.
void settle(SQLite::Database& database, v1::Job& job, int64_t room_wanted) {
  Statement(database, "UPDATE jobs SET pausing = 0, room_wanted = nullif(?, 0) WHERE id = ?")
      .run(room_wanted, job.id());
  if (job.state() != v1::JOB_STATE_QUEUED) Statement(database, "DELETE FROM job_turns WHERE job_id = ?").run(job.id());
  has_ended(job) ? queue_deliveries(database, job) : rewind(database, job);
}

}  // namespace

Store::Store(const std::filesystem::path& path, std::function<bool()> make_room) : make_room_(std::move(make_room)) {
  while (true) {
    try {
      open(path);
      return;
    } catch (const SQLite::Exception& error) {
      if (is_disk_full(error) && make_room_ && make_room_()) continue;
      if (error.getErrorCode() == SQLITE_NOTADB || error.getErrorCode() == SQLITE_CORRUPT) {
        fail(ErrorCode::kDataLoss, "the database {} is damaged ({}); restore a back-up, or run traind --rebuild-index",
             path.string(), error.what());
      }
      fail(ErrorCode::kFailedPrecondition, "cannot open the database {}: {}", path.string(),
           is_disk_full(error) ? "the disk is full" : error.what());
    }
  }
}

void Store::open(const std::filesystem::path& path) {
  writer_.reset();
  const int patience = is_on_shared_file_system(path.parent_path()) ? kBusyMillisecondsIfShared : kBusyMilliseconds;
  writer_ = std::make_unique<SQLite::Database>(path.string(), SQLite::OPEN_READWRITE | SQLite::OPEN_CREATE, patience);
  migrate(*writer_);
  reader_ = std::make_unique<SQLite::Database>(path.string(), SQLite::OPEN_READONLY, patience);
  history_reader_ = std::make_unique<SQLite::Database>(path.string(), SQLite::OPEN_READONLY, patience);
}

Store::~Store() = default;

bool Store::is_sound() const {
  const std::lock_guard lock(reader_mutex_);
  try {
    return reader_->execAndGet("PRAGMA quick_check(1)").getString() == "ok";
  } catch (const SQLite::Exception&) {
    return false;
  }
}

void Store::write(Urgency urgency, const Change& change) {
  const std::lock_guard lock(writer_mutex_);
  while (true) {
    try {
      SQLite::Transaction transaction(*writer_);
      change(*writer_);
      return transaction.commit();
    } catch (const SQLite::Exception& error) {
      if (is_disk_full(error) && urgency == Urgency::kUrgent && make_room_ && make_room_()) {
        writer_->tryExec("PRAGMA wal_checkpoint");  // The journal then starts again at its first page.
        continue;
      }
      fail(is_disk_full(error) ? ErrorCode::kResourceExhausted : ErrorCode::kInternal, "cannot write to {}: {}",
           writer_->getFilename(), error.what());
    }
  }
}

void Store::read(const std::function<void(SQLite::Database&)>& query) const {
  const std::lock_guard lock(reader_mutex_);
  query(*reader_);
}

void Store::write_job(const v1::Job& job, Urgency urgency, const Change& change) {
  write(urgency, [&](SQLite::Database& database) {
    Statement add_step(database, "INSERT OR REPLACE INTO steps VALUES (?, ?, ?, ?, ?, ?, ?, ?)");
    for (const v1::StepRecord& step : buffered_steps(job.id())) {
      add_step.run(job.id(), step.step(), step.loss(), step.lr(), step.elapsed_seconds(), step.phase(),
                   step.allocated_bytes(), step.cached_bytes());
    }
    if (job.has_validation()) {
      Statement(database, "INSERT OR REPLACE INTO validations VALUES (?, ?, ?)")
          .run(job.id(), job.validation().step(), job.validation());
    }
    change(database);
    Statement(database, "UPDATE jobs SET state = ?, job = ? WHERE id = ?").run(int{job.state()}, job, job.id());
  });
  const std::lock_guard lock(buffer_mutex_);
  buffers_.erase(job.id());
}

int64_t Store::insert(const JobRecord& record, const std::string& request_id, const std::vector<std::string>& sources) {
  const NewJob job{.record = record, .request_id = request_id, .sources = sources};
  return insert_all({&job, 1}).front();
}

std::vector<int64_t> Store::insert_all(std::span<const NewJob> jobs) {
  std::vector<int64_t> sequences;
  write(Urgency::kRoutine, [&](SQLite::Database& database) {
    for (const NewJob& job : jobs) sequences.push_back(insert_job(database, job));
  });
  return sequences;
}

std::optional<v1::JobSpec> Store::submitted_spec(const std::string& id) const {
  const std::lock_guard lock(reader_mutex_);
  Statement row(*reader_, "SELECT spec FROM submitted_specs WHERE job_id = ?", id);
  return row.next() ? std::optional(row.message<v1::JobSpec>(0)) : std::nullopt;
}

std::optional<JobRecord> Store::find(const std::string& id) const {
  const std::lock_guard lock(reader_mutex_);
  Statement row(*reader_,
                "SELECT sequence, keeps_data_roots, pausing, " + kJobColumns + " FROM jobs WHERE id = ? AND state != ?",
                id, kDeleted);
  if (!row.next()) return std::nullopt;
  return JobRecord{.sequence = row[0].getInt64(),
                   .job = decode_job(row[3].getString(), row[4].getString()),
                   .data_roots = texts(Statement(*reader_, "SELECT path FROM data_roots WHERE job_id = ?", id)),
                   .keeps_data_roots = row[1].getInt() != 0,
                   .pausing = row[2].getInt() != 0};
}

std::optional<std::string> Store::find_request(const std::string& owner, const std::string& request_id) const {
  const std::lock_guard lock(reader_mutex_);
  Statement row(*reader_, "SELECT job_id FROM requests WHERE owner = ? AND request_id = ?", owner, request_id);
  return row.next() ? std::optional(row[0].getString()) : std::nullopt;
}

std::vector<std::string> Store::ids_in_state(v1::JobState state) const {
  const std::lock_guard lock(reader_mutex_);
  return texts(Statement(*reader_, "SELECT id FROM jobs WHERE state = ? ORDER BY sequence", int{state}));
}

std::vector<std::string> Store::all_ids() const {
  const std::lock_guard lock(reader_mutex_);
  return texts(Statement(*reader_, "SELECT id FROM jobs ORDER BY id"));
}

std::map<v1::JobState, int64_t> Store::count_by_state() const {
  const std::lock_guard lock(reader_mutex_);
  Statement rows(*reader_, "SELECT state, count(*) FROM jobs WHERE state != ? GROUP BY state", kDeleted);
  std::map<v1::JobState, int64_t> counts;
  while (rows.next()) counts[static_cast<v1::JobState>(rows[0].getInt())] = rows[1].getInt64();
  return counts;
}

v1::ListJobsResponse Store::list(const v1::ListJobsRequest& filter, int64_t before, int limit, size_t max_bytes) const {
  const auto& labels = filter.labels();
  const bool by_state = filter.state() != v1::JOB_STATE_UNSPECIFIED;
  std::string sql = "SELECT sequence, " + kJobColumns + " FROM jobs WHERE sequence < ? AND ";
  sql += by_state ? "state = ?" : "state != ?";
  if (!filter.owner().empty()) sql += " AND owner = ?";
  for (size_t i = 0; i < labels.size(); ++i) {
    sql += " AND EXISTS (SELECT 1 FROM labels WHERE job_id = id AND key = ? AND value = ?)";
  }
  v1::ListJobsResponse page;
  std::vector<std::pair<std::string, std::string>>
      encoded;  // Parsing takes most of the time, and is done without the lock.
  {
    const std::lock_guard lock(reader_mutex_);
    Statement rows(*reader_, sql + " ORDER BY sequence DESC", before, by_state ? int{filter.state()} : kDeleted);
    if (!filter.owner().empty()) rows.bind(filter.owner());
    for (const auto& [key, value] : labels) {
      rows.bind(key);
      rows.bind(value);
    }
    for (size_t bytes = 0; rows.next(); before = rows[0].getInt64()) {
      if (std::ssize(encoded) == limit || bytes >= max_bytes) {
        page.set_next_page_token(std::to_string(before));
        break;
      }
      bytes += encoded.emplace_back(rows[1].getString(), rows[2].getString()).first.size();
    }
  }
  for (const auto& [job, best] : encoded) *page.add_jobs() = decode_job(job, best);
  return page;
}

void Store::save(const v1::Job& job) {
  write_job(job, Urgency::kRoutine, [](SQLite::Database&) {});
}

void Store::save_validation(v1::Job& job, const v1::Validation& validation) {
  *job.mutable_validation() = without_class_scores(validation);
  write_job(job, Urgency::kRoutine,
            [&](SQLite::Database& database) { store_class_scores(database, job.id(), validation); });
}

void Store::set_pausing(const std::string& id, bool pausing) {
  write(Urgency::kUrgent, [&](SQLite::Database& database) {
    Statement(database, "UPDATE jobs SET pausing = ? WHERE id = ?").run(int{pausing}, id);
  });
}

void Store::change_state(v1::Job& job) {
  write_job(job, Urgency::kUrgent, [&](SQLite::Database& database) {
    Statement(database, "UPDATE attempts SET forgiven = 1 WHERE job_id = ?").run(job.id());
    settle(database, job, 0);
  });
}

std::vector<std::string> Store::ids_with_room(int64_t available) const {
  const std::lock_guard lock(reader_mutex_);
  return texts(Statement(*reader_, "SELECT id FROM jobs WHERE room_wanted <= ?", available));
}

std::optional<std::string> Store::find_dependent(const std::string& id) const {
  const std::lock_guard lock(reader_mutex_);
  Statement row(*reader_, "SELECT id FROM sources JOIN jobs ON id = job_id WHERE source_id = ? AND state IN (?, ?, ?)",
                id, int{v1::JOB_STATE_QUEUED}, int{v1::JOB_STATE_RUNNING}, int{v1::JOB_STATE_PAUSED});
  return row.next() ? std::optional(row[0].getString()) : std::nullopt;
}

void Store::mark_deleted(const std::string& id) {
  write(Urgency::kUrgent, [&](SQLite::Database& database) {
    Statement(database, "UPDATE jobs SET state = ?, room_wanted = NULL WHERE id = ?").run(kDeleted, id);
    Statement(database, "DELETE FROM requests WHERE job_id = ?").run(id);
  });
}

std::vector<std::string> Store::deleted_ids() const {
  const std::lock_guard lock(reader_mutex_);
  return texts(Statement(*reader_, "SELECT id FROM jobs WHERE state = ?", kDeleted));
}

void Store::purge(const std::string& id) {
  for (bool done = false; !done;) {
    write(Urgency::kUrgent, [&](SQLite::Database& database) {
      Statement(database,
                "DELETE FROM steps WHERE job_id = ?1 AND step < (SELECT min(step) FROM steps WHERE job_id = ?1) + ?2")
          .run(id, kStepsPerPurge);
      done = !Statement(database, "SELECT 1 FROM steps WHERE job_id = ?", id).next();
      if (done) Statement(database, "DELETE FROM jobs WHERE id = ?").run(id);
    });
  }
  const std::lock_guard lock(buffer_mutex_);
  buffers_.erase(id);
}

void Store::begin_attempt(v1::Job& job) {
  write_job(job, Urgency::kRoutine, [&](SQLite::Database& database) {
    rewind(database, job);
    Statement(database,
              "INSERT INTO attempts (job_id, number, device, from_step, start_time) VALUES (?, ?, ?, ?, datetime())")
        .run(job.id(), job.attempt(), job.device(), job.step());
  });
}

void Store::end_attempt(v1::Job& job, const Ending& ending) {
  write_job(job, Urgency::kUrgent, [&](SQLite::Database& database) {
    Statement(database,
              "UPDATE attempts SET end_time = datetime(), outcome = ?, detail = ? WHERE job_id = ? AND number = ?")
        .run(kOutcomeNames.at(ending.outcome), ending.detail, job.id(), job.attempt());
    settle(database, job, job.state() == v1::JOB_STATE_PAUSED ? ending.room_wanted : 0);
  });
}

std::vector<std::string> Store::endings_since_checkpoint(const std::string& id, Ending::Outcome outcome) const {
  const std::lock_guard lock(reader_mutex_);
  return texts(Statement(
      *reader_, "SELECT detail FROM attempts WHERE job_id = ? AND outcome = ? AND from_step = ? AND NOT forgiven", id,
      kOutcomeNames.at(outcome), latest_checkpoint_step(*reader_, id)));
}

void Store::add_checkpoint(const std::string& id, const v1::Checkpoint& checkpoint, const std::string& manifest_xxh3,
                           bool is_best) {
  v1::Checkpoint row = checkpoint;
  if (row.has_validation()) *row.mutable_validation() = without_class_scores(checkpoint.validation());
  write(Urgency::kUrgent, [&](SQLite::Database& database) {
    Statement(database, "INSERT INTO checkpoints VALUES (?, ?, ?, ?, NULL)").run(id, row.step(), row, manifest_xxh3);
    if (!checkpoint.has_validation()) return;
    Statement(database, "INSERT OR IGNORE INTO validations VALUES (?, ?, ?)").run(id, row.step(), row.validation());
    store_class_scores(database, id, checkpoint.validation());
    Statement job(database, "SELECT job FROM jobs WHERE id = ?", id);
    job.next();
    record_merit(database, job.message<v1::Job>(0), checkpoint);
    if (!is_best) return;
    Statement(database,
              "UPDATE checkpoints SET merit = NULL WHERE job_id = ?1 AND step < ?2 AND merit > "
              "(SELECT merit FROM checkpoints WHERE job_id = ?1 AND step = ?2)")
        .run(id, checkpoint.step());
  });
}

std::vector<int32_t> Store::ranked_steps(const std::string& id) const {
  const std::lock_guard lock(reader_mutex_);
  Statement rows(*reader_, "SELECT step " + ranking("?"), id);
  std::vector<int32_t> steps;
  while (rows.next()) steps.push_back(rows[0].getInt());
  return steps;
}

std::string Store::manifest_xxh3(const std::string& id, int32_t step) const {
  const std::lock_guard lock(reader_mutex_);
  Statement row(*reader_, "SELECT manifest_xxh3 FROM checkpoints WHERE job_id = ? AND step = ?", id, step);
  return row.next() ? row[0].getString() : "";
}

void Store::remove_checkpoints(const std::string& id, const std::vector<int32_t>& steps) {
  write(Urgency::kUrgent, [&](SQLite::Database& database) {
    Statement remove(database, "DELETE FROM checkpoints WHERE job_id = ? AND step = ?");
    for (const int32_t step : steps) remove.run(id, step);
  });
}

std::vector<v1::Checkpoint> Store::checkpoints(const std::string& id) const {
  const std::lock_guard lock(reader_mutex_);
  Statement rows(*reader_, "SELECT checkpoint FROM checkpoints WHERE job_id = ? ORDER BY step", id);
  std::vector<v1::Checkpoint> found;
  while (rows.next()) found.push_back(rows.message<v1::Checkpoint>(0));
  return found;
}

}  // namespace traind
