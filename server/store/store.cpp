#include "server/store/store.h"

#include <SQLiteCpp/Database.h>
#include <SQLiteCpp/Statement.h>
#include <SQLiteCpp/Transaction.h>
#include <sqlite3.h>

#include <array>

#include "base/error.h"
#include "server/store/schema.h"

namespace traind {
namespace {

using google::protobuf::MessageLite;

constexpr int kBusyMilliseconds = 5000;  // Only another program, such as a back-up, can make the daemon wait.
constexpr std::array kOutcomeNames{"finished", "suspended", "failed", "cancelled", "crashed", "interrupted"};

// A statement with its parameters bound in order. Messages are bound as blobs.
class Query {
 public:
  template <typename... Values>
  Query(SQLite::Database& database, const std::string& sql, const Values&... values) : statement_(database, sql) {
    (bind(values), ...);
  }

  template <typename Value>
  void bind(const Value& value) {
    if constexpr (std::is_base_of_v<MessageLite, Value>) {
      const std::string bytes = value.SerializeAsString();
      statement_.bind(++bound_, bytes.data(), static_cast<int>(bytes.size()));
    } else {
      statement_.bind(++bound_, value);
    }
  }

  // Binds further parameters and executes. Afterwards the statement can be run again with all of its parameters.
  template <typename... Values>
  void run(const Values&... values) {
    (bind(values), ...);
    statement_.exec();
    statement_.reset();
    bound_ = 0;
  }

  bool next() { return statement_.executeStep(); }
  SQLite::Column operator[](int column) { return statement_.getColumn(column); }

  template <typename Message>
  Message message(int column) {
    Message parsed;
    if (!parsed.ParseFromString(statement_.getColumn(column).getString())) {
      fail(ErrorCode::kDataLoss, "the database holds a damaged {}", parsed.GetTypeName());
    }
    return parsed;
  }

 private:
  SQLite::Statement statement_;
  int bound_ = 0;
};

int32_t latest_checkpoint_step(SQLite::Database& database, const std::string& id) {
  Query latest(database, "SELECT coalesce(max(step), 0) FROM checkpoints WHERE job_id = ?", id);
  latest.next();
  return latest[0].getInt();
}

void rewind(SQLite::Database& database, v1::Job& job) {
  const int32_t step = latest_checkpoint_step(database, job.id());
  Query(database, "DELETE FROM steps WHERE job_id = ? AND step > ?").run(job.id(), step);
  Query(database, "DELETE FROM validations WHERE job_id = ? AND step > ?").run(job.id(), step);
  if (job.step() == step) return;

  job.set_step(step);
  job.clear_epoch();  // The next worker reports both.
  job.clear_phase();
  Query last(database, "SELECT loss, lr FROM steps WHERE job_id = ? AND step = ?", job.id(), step);
  const bool found = last.next();
  job.set_loss(found ? last[0].getDouble() : 0);
  job.set_lr(found ? last[1].getDouble() : 0);
  job.clear_validation();
  Query validated(database, "SELECT validation FROM validations WHERE job_id = ? ORDER BY step DESC", job.id());
  if (validated.next()) *job.mutable_validation() = validated.message<v1::Validation>(0);
}

}  // namespace

Store::Store(const std::filesystem::path& path) {
  try {
    writer_ = std::make_unique<SQLite::Database>(path.string(), SQLite::OPEN_READWRITE | SQLite::OPEN_CREATE,
                                                 kBusyMilliseconds);
    migrate(*writer_);
    reader_ = std::make_unique<SQLite::Database>(path.string(), SQLite::OPEN_READONLY, kBusyMilliseconds);
  } catch (const SQLite::Exception& error) {
    fail(ErrorCode::kFailedPrecondition, "cannot open the database {}: {}", path.string(), error.what());
  }
}

Store::~Store() = default;

void Store::write(const Change& change) {
  const std::lock_guard lock(writer_mutex_);
  try {
    SQLite::Transaction transaction(*writer_);
    change(*writer_);
    transaction.commit();
  } catch (const SQLite::Exception& error) {
    fail(error.getErrorCode() == SQLITE_FULL ? ErrorCode::kResourceExhausted : ErrorCode::kInternal,
         "cannot write to {}: {}", writer_->getFilename(), error.what());
  }
}

void Store::write_job(const v1::Job& job, const Change& change) {
  write([&](SQLite::Database& database) {
    Query add_step(database, "INSERT OR REPLACE INTO steps VALUES (?, ?, ?, ?, ?)");
    for (const v1::StepRecord& step : buffered_steps(job.id())) {
      add_step.run(job.id(), step.step(), step.loss(), step.lr(), step.elapsed_seconds());
    }
    if (job.has_validation()) {
      Query(database, "INSERT OR REPLACE INTO validations VALUES (?, ?, ?)")
          .run(job.id(), job.validation().step(), job.validation());
    }
    change(database);
    Query(database, "UPDATE jobs SET state = ?, job = ? WHERE id = ?").run(int{job.state()}, job, job.id());
  });
  const std::lock_guard lock(buffer_mutex_);
  buffers_.erase(job.id());
}

int64_t Store::insert(const v1::Job& job, const std::string& request_id, const std::vector<std::string>& data_roots) {
  int64_t sequence = 0;
  write([&](SQLite::Database& database) {
    Query(database, "INSERT INTO jobs (id, request_id, state, job) VALUES (?, nullif(?, ''), ?, ?)")
        .run(job.id(), request_id, int{job.state()}, job);
    sequence = database.getLastInsertRowid();
    Query add_label(database, "INSERT INTO labels VALUES (?, ?, ?)");
    for (const auto& [key, value] : job.spec().labels()) add_label.run(job.id(), key, value);
    Query add_root(database, "INSERT OR IGNORE INTO data_roots VALUES (?, ?)");
    for (const std::string& root : data_roots) add_root.run(job.id(), root);
  });
  return sequence;
}

std::optional<JobRecord> Store::find(const std::string& id) const {
  const std::lock_guard lock(reader_mutex_);
  Query row(*reader_, "SELECT sequence, job FROM jobs WHERE id = ?", id);
  if (!row.next()) return std::nullopt;
  JobRecord record{row[0].getInt64(), row.message<v1::Job>(1)};
  Query roots(*reader_, "SELECT path FROM data_roots WHERE job_id = ?", id);
  while (roots.next()) record.data_roots.push_back(roots[0].getString());
  return record;
}

std::optional<std::string> Store::find_request(const std::string& request_id) const {
  const std::lock_guard lock(reader_mutex_);
  Query row(*reader_, "SELECT id FROM jobs WHERE request_id = ?", request_id);
  return row.next() ? std::optional(row[0].getString()) : std::nullopt;
}

std::vector<std::string> Store::ids_in_state(v1::JobState state) const {
  const std::lock_guard lock(reader_mutex_);
  Query rows(*reader_, "SELECT id FROM jobs WHERE state = ? ORDER BY sequence", int{state});
  std::vector<std::string> ids;
  while (rows.next()) ids.push_back(rows[0].getString());
  return ids;
}

std::map<v1::JobState, int64_t> Store::count_by_state() const {
  const std::lock_guard lock(reader_mutex_);
  Query rows(*reader_, "SELECT state, count(*) FROM jobs GROUP BY state");
  std::map<v1::JobState, int64_t> counts;
  while (rows.next()) counts[static_cast<v1::JobState>(rows[0].getInt())] = rows[1].getInt64();
  return counts;
}

void Store::scan(const google::protobuf::Map<std::string, std::string>& labels, int64_t before,
                 const std::function<bool(int64_t, v1::Job)>& visit) const {
  std::string sql = "SELECT sequence, job FROM jobs WHERE sequence < ?";
  for (size_t i = 0; i < labels.size(); ++i) {
    sql += " AND EXISTS (SELECT 1 FROM labels WHERE job_id = id AND key = ? AND value = ?)";
  }
  const std::lock_guard lock(reader_mutex_);
  Query rows(*reader_, sql + " ORDER BY sequence DESC", before);
  for (const auto& [key, value] : labels) {
    rows.bind(key);
    rows.bind(value);
  }
  while (rows.next()) {
    if (!visit(rows[0].getInt64(), rows.message<v1::Job>(1))) break;
  }
}

void Store::buffer_steps(const std::string& id, const google::protobuf::RepeatedPtrField<v1::StepRecord>& steps) {
  const std::lock_guard lock(buffer_mutex_);
  std::vector<v1::StepRecord>& buffer = buffers_[id];
  buffer.insert(buffer.end(), steps.begin(), steps.end());
}

std::vector<v1::StepRecord> Store::buffered_steps(const std::string& id) const {
  const std::lock_guard lock(buffer_mutex_);
  const auto found = buffers_.find(id);
  return found == buffers_.end() ? std::vector<v1::StepRecord>() : found->second;
}

void Store::save(const v1::Job& job) {
  write_job(job, [](SQLite::Database&) {});
}

v1::History Store::history(const std::string& id, int32_t after_step, int limit) const {
  // The buffer is read first, so that a commit in between repeats steps and loses none.
  const std::vector<v1::StepRecord> buffered = buffered_steps(id);
  v1::History page;
  int32_t last_step = after_step;
  const auto add = [&](const v1::StepRecord& record) {
    if (record.step() <= last_step) return;
    if (page.steps_size() == limit) return page.set_next_page_token(std::to_string(last_step));
    *page.add_steps() = record;
    last_step = record.step();
  };

  const std::lock_guard lock(reader_mutex_);
  Query steps(*reader_,
              "SELECT step, loss, lr, elapsed_seconds FROM steps WHERE job_id = ? AND step > ? ORDER BY step LIMIT ?",
              id, after_step, limit + 1);
  for (v1::StepRecord record; steps.next(); add(record)) {
    record.set_step(steps[0].getInt());
    record.set_loss(steps[1].getDouble());
    record.set_lr(steps[2].getDouble());
    record.set_elapsed_seconds(steps[3].getDouble());
  }
  for (const v1::StepRecord& record : buffered) add(record);

  Query validations(*reader_,
                    "SELECT validation FROM validations WHERE job_id = ? AND step > ? AND step <= ? ORDER BY step", id,
                    after_step, last_step);
  while (validations.next()) *page.add_validations() = validations.message<v1::Validation>(0);
  return page;
}

void Store::begin_attempt(const v1::Job& job, int32_t from_step) {
  write_job(job, [&](SQLite::Database& database) {
    Query(database,
          "INSERT INTO attempts (job_id, number, device, from_step, start_time) VALUES (?, ?, ?, ?, datetime())")
        .run(job.id(), job.attempt(), job.device(), from_step);
  });
}

void Store::end_attempt(v1::Job& job, const Ending& ending) {
  write_job(job, [&](SQLite::Database& database) {
    Query(database,
          "UPDATE attempts SET end_time = datetime(), outcome = ?, detail = ? WHERE job_id = ? AND number = ?")
        .run(kOutcomeNames.at(ending.outcome), ending.detail, job.id(), job.attempt());
    if (job.state() == v1::JOB_STATE_QUEUED) rewind(database, job);
  });
}

int Store::crashes_since_checkpoint(const std::string& id) const {
  const std::lock_guard lock(reader_mutex_);
  Query count(*reader_, "SELECT count(*) FROM attempts WHERE job_id = ? AND outcome = ? AND from_step = ?", id,
              kOutcomeNames[Ending::kCrashed], latest_checkpoint_step(*reader_, id));
  count.next();
  return count[0].getInt();
}

void Store::add_checkpoint(const std::string& id, const v1::Checkpoint& checkpoint) {
  write([&](SQLite::Database& database) {
    Query(database, "INSERT INTO checkpoints VALUES (?, ?, ?)").run(id, checkpoint.step(), checkpoint);
  });
}

void Store::remove_checkpoints(const std::string& id, const std::vector<int32_t>& steps) {
  write([&](SQLite::Database& database) {
    Query remove(database, "DELETE FROM checkpoints WHERE job_id = ? AND step = ?");
    for (const int32_t step : steps) remove.run(id, step);
  });
}

std::vector<v1::Checkpoint> Store::checkpoints(const std::string& id) const {
  const std::lock_guard lock(reader_mutex_);
  Query rows(*reader_, "SELECT checkpoint FROM checkpoints WHERE job_id = ? ORDER BY step", id);
  std::vector<v1::Checkpoint> found;
  while (rows.next()) found.push_back(rows.message<v1::Checkpoint>(0));
  return found;
}

}  // namespace traind
