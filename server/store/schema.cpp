#include "server/store/schema.h"

#include <SQLiteCpp/Database.h>
#include <SQLiteCpp/Transaction.h>

#include <array>
#include <functional>

#include "base/error.h"
#include "proto/scores.h"
#include "proto/stored_spec.h"
#include "server/account.h"
#include "server/store/journal.h"
#include "server/store/statement.h"
#include "server/store/upgrade.h"

namespace traind {
namespace {

// Rewrites each message in a column of the job's rows.
template <typename Message>
void rewrite(SQLite::Database& database, const char* table, const char* column, const std::string& id,
             const std::function<void(Message&)>& change) {
  Statement rows(database, fmt::format("SELECT step, {} FROM {} WHERE job_id = ?", column, table), id);
  Statement update(database, fmt::format("UPDATE {} SET {} = ? WHERE job_id = ? AND step = ?", table, column));
  while (rows.next()) {
    const int32_t step = rows[0].getInt();
    auto message = rows.message<Message>(1);
    change(message);
    update.run(message, id, step);
  }
}

bool has_any_dice(SQLite::Database& database, const std::string& id) {
  Statement rows(database, "SELECT validation FROM validations WHERE job_id = ?", id);
  while (rows.next()) {
    if (rows.message<v1::Validation>(0).dice() > 0) return true;
  }
  return false;
}

// Gives scores their presence, ranks the checkpoints, and writes down what each spec left unsaid.
void convert_to_schema_4(SQLite::Database& database) {
  Statement jobs(database, "SELECT id, job FROM jobs");
  while (jobs.next()) {
    const std::string id = jobs[0].getString();
    auto job = jobs.message<v1::Job>(1);
    upgrade_stored_spec(*job.mutable_spec());
    const bool has_dice = has_any_dice(database, id);
    const auto mark = [&](v1::Validation& validation) { mark_applicable_scores(validation, job.spec(), has_dice); };
    rewrite<v1::Validation>(database, "validations", "validation", id, mark);
    rewrite<v1::Checkpoint>(database, "checkpoints", "checkpoint", id, [&](v1::Checkpoint& checkpoint) {
      if (!checkpoint.has_validation()) return;
      mark(*checkpoint.mutable_validation());
      record_merit(database, job, checkpoint);
    });
    if (job.has_validation()) mark(*job.mutable_validation());
    Statement(database, "UPDATE jobs SET job = ? WHERE id = ?").run(job, id);
  }
}

// Gives each validation its map of scores, and each job its task and what Predict takes. The ranking stays as it is.
void convert_to_schema_5(SQLite::Database& database) {
  Statement jobs(database, "SELECT id, job FROM jobs");
  while (jobs.next()) {
    const std::string id = jobs[0].getString();
    auto job = jobs.message<v1::Job>(1);
    rewrite<v1::Validation>(database, "validations", "validation", id, upgrade_stored_validation);
    rewrite<v1::Checkpoint>(database, "checkpoints", "checkpoint", id, [](v1::Checkpoint& checkpoint) {
      if (checkpoint.has_validation()) upgrade_stored_validation(*checkpoint.mutable_validation());
    });
    upgrade_stored_job(job);
    Statement(database, "UPDATE jobs SET job = ? WHERE id = ?").run(job, id);
  }
}

// Gives every job to the admin.
void convert_to_schema_6(SQLite::Database& database) {
  Statement jobs(database, "SELECT id, job FROM jobs");
  while (jobs.next()) {
    auto job = jobs.message<v1::Job>(1);
    job.set_owner(kAdminName);
    Statement(database, "UPDATE jobs SET job = ? WHERE id = ?").run(job, jobs[0].getString());
  }
}

// jobs.request_id stays empty from here on: SQLite cannot drop a column that is UNIQUE.
constexpr const char* kSchema6 = R"sql(
ALTER TABLE jobs ADD COLUMN owner TEXT NOT NULL DEFAULT 'admin';
CREATE INDEX jobs_by_owner ON jobs (owner, state);

CREATE TABLE requests (
  owner TEXT NOT NULL,
  request_id TEXT NOT NULL,
  job_id TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
  PRIMARY KEY (owner, request_id)
) WITHOUT ROWID;
CREATE INDEX requests_by_job ON requests (job_id);
INSERT INTO requests SELECT owner, request_id, id FROM jobs WHERE request_id IS NOT NULL;
UPDATE jobs SET request_id = NULL;

CREATE TABLE tokens (
  name TEXT NOT NULL PRIMARY KEY,
  sha256 TEXT NOT NULL,
  token BLOB NOT NULL
) WITHOUT ROWID;

CREATE TABLE events (
  sequence INTEGER PRIMARY KEY AUTOINCREMENT,
  actor TEXT NOT NULL,
  action TEXT NOT NULL,
  refused INTEGER NOT NULL,
  job_id TEXT NOT NULL,
  job_owner TEXT NOT NULL,
  event BLOB NOT NULL
);
CREATE INDEX events_by_actor ON events (actor, action, refused);
CREATE INDEX events_by_job ON events (job_id);

CREATE TABLE submitted_specs (
  job_id TEXT PRIMARY KEY REFERENCES jobs (id) ON DELETE CASCADE,
  spec BLOB NOT NULL
);

CREATE TABLE job_turns (
  job_id TEXT NOT NULL PRIMARY KEY REFERENCES jobs (id) ON DELETE CASCADE,
  turn INTEGER NOT NULL
) WITHOUT ROWID;

CREATE TABLE lane_turns (
  priority INTEGER NOT NULL,
  owner TEXT NOT NULL,
  gpu_model TEXT NOT NULL,
  turn INTEGER NOT NULL,
  PRIMARY KEY (priority, owner, gpu_model)
) WITHOUT ROWID;

CREATE TABLE deliveries (
  sequence INTEGER PRIMARY KEY AUTOINCREMENT,
  id TEXT NOT NULL,
  webhook TEXT NOT NULL,
  job_id TEXT NOT NULL,
  queue_time INTEGER NOT NULL DEFAULT (unixepoch()),
  tries INTEGER NOT NULL DEFAULT 0,
  not_before INTEGER NOT NULL DEFAULT 0,
  job BLOB NOT NULL
);
CREATE INDEX deliveries_in_order ON deliveries (webhook, tries, sequence);
CREATE INDEX deliveries_by_not_before ON deliveries (webhook, not_before);
)sql";

struct Migration {
  const char* sql;
  // Converts what SQL cannot. It runs after `sql`, in the same transaction.
  void (*convert)(SQLite::Database&) = nullptr;
};

// Entry N takes user_version from N to N + 1. Append new ones; never edit one that has been released.
// A BLOB is the traind.v1 message that its column is named after, in protobuf's wire format.
constexpr std::array kMigrations{Migration{R"sql(
CREATE TABLE jobs (
  sequence INTEGER PRIMARY KEY AUTOINCREMENT,
  id TEXT NOT NULL UNIQUE,
  request_id TEXT UNIQUE,
  state INTEGER NOT NULL,
  job BLOB NOT NULL
);
CREATE INDEX jobs_by_state ON jobs (state);

CREATE TABLE labels (
  job_id TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
  key TEXT NOT NULL,
  value TEXT NOT NULL,
  PRIMARY KEY (job_id, key)
) WITHOUT ROWID;

CREATE TABLE data_roots (
  job_id TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
  path TEXT NOT NULL,
  PRIMARY KEY (job_id, path)
) WITHOUT ROWID;

CREATE TABLE attempts (
  job_id TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
  number INTEGER NOT NULL,
  device TEXT NOT NULL,
  from_step INTEGER NOT NULL,
  start_time TEXT NOT NULL,
  end_time TEXT,
  outcome TEXT,
  detail TEXT,
  PRIMARY KEY (job_id, number)
) WITHOUT ROWID;

CREATE TABLE steps (
  job_id TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
  step INTEGER NOT NULL,
  loss REAL,
  lr REAL,
  elapsed_seconds REAL,
  PRIMARY KEY (job_id, step)
) WITHOUT ROWID;

CREATE TABLE validations (
  job_id TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
  step INTEGER NOT NULL,
  validation BLOB NOT NULL,
  PRIMARY KEY (job_id, step)
) WITHOUT ROWID;

CREATE TABLE checkpoints (
  job_id TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
  step INTEGER NOT NULL,
  checkpoint BLOB NOT NULL,
  PRIMARY KEY (job_id, step)
) WITHOUT ROWID;
)sql"},
                                 Migration{R"sql(
ALTER TABLE jobs ADD COLUMN pausing INTEGER NOT NULL DEFAULT 0;
ALTER TABLE jobs ADD COLUMN room_wanted INTEGER;
ALTER TABLE jobs ADD COLUMN keeps_data_roots INTEGER NOT NULL DEFAULT 1;
ALTER TABLE attempts ADD COLUMN forgiven INTEGER NOT NULL DEFAULT 0;
ALTER TABLE checkpoints ADD COLUMN manifest_xxh3 TEXT;
CREATE INDEX jobs_by_room_wanted ON jobs (room_wanted) WHERE room_wanted IS NOT NULL;

CREATE TABLE sources (
  job_id TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
  source_id TEXT NOT NULL,
  PRIMARY KEY (job_id, source_id)
) WITHOUT ROWID;
CREATE INDEX sources_by_source ON sources (source_id);
)sql"},
                                 Migration{R"sql(
ALTER TABLE steps ADD COLUMN phase INTEGER;
ALTER TABLE steps ADD COLUMN allocated_bytes INTEGER;
ALTER TABLE steps ADD COLUMN cached_bytes INTEGER;
)sql"},
                                 Migration{"ALTER TABLE checkpoints ADD COLUMN merit REAL", convert_to_schema_4},
                                 Migration{R"sql(
CREATE TABLE class_scores (
  job_id TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
  step INTEGER NOT NULL,
  validation BLOB NOT NULL,
  PRIMARY KEY (job_id, step)
);
)sql",
                                           convert_to_schema_5},
                                 Migration{kSchema6, convert_to_schema_6}};

}  // namespace

void record_merit(SQLite::Database& database, const v1::Job& job, const v1::Checkpoint& checkpoint) {
  const std::string& metric = job.spec().validation().metric();
  if (const std::optional<double> value = metric_of(checkpoint.validation(), metric)) {
    Statement(database, "UPDATE checkpoints SET merit = ? WHERE job_id = ? AND step = ?")
        .run(merit_of(*value, job.spec().validation()), job.id(), checkpoint.step());
  }
}

void migrate(SQLite::Database& database) {
  prepare_journal(database);
  const size_t found = database.execAndGet("PRAGMA user_version").getUInt();
  if (found > kMigrations.size()) {
    fail(ErrorCode::kFailedPrecondition,
         "{} has schema version {}, and traind {} reads up to version {}; run a newer traind on it",
         database.getFilename(), found, TRAIND_VERSION, kMigrations.size());
  }
  choose_journal(database);
  database.exec("PRAGMA foreign_keys = ON");
  for (size_t version = found; version < kMigrations.size(); ++version) {
    SQLite::Transaction transaction(database);
    database.exec(kMigrations[version].sql);
    if (kMigrations[version].convert != nullptr) kMigrations[version].convert(database);
    database.exec(fmt::format("PRAGMA user_version = {}", version + 1));
    transaction.commit();
  }
}

}  // namespace traind
