#include "server/store/schema.h"

#include <SQLiteCpp/Database.h>
#include <SQLiteCpp/Transaction.h>

#include <array>

#include "base/error.h"

namespace traind {
namespace {

// Entry N takes user_version from N to N + 1. Append new ones; never edit one that has been released.
// A BLOB is the traind.v1 message that its column is named after, in protobuf's wire format.
constexpr std::array kMigrations{R"sql(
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
)sql",
                                 R"sql(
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
)sql",
                                 R"sql(
ALTER TABLE steps ADD COLUMN phase INTEGER;
ALTER TABLE steps ADD COLUMN allocated_bytes INTEGER;
ALTER TABLE steps ADD COLUMN cached_bytes INTEGER;
)sql"};

}  // namespace

void migrate(SQLite::Database& database) {
  const size_t found = database.execAndGet("PRAGMA user_version").getUInt();
  if (found > kMigrations.size()) {
    fail(ErrorCode::kFailedPrecondition,
         "{} has schema version {}, and traind {} reads up to version {}; run a newer traind on it",
         database.getFilename(), found, TRAIND_VERSION, kMigrations.size());
  }
  database.exec("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON");
  for (size_t version = found; version < kMigrations.size(); ++version) {
    SQLite::Transaction transaction(database);
    database.exec(kMigrations[version]);
    database.exec(fmt::format("PRAGMA user_version = {}", version + 1));
    transaction.commit();
  }
}

}  // namespace traind
