#pragma once

#include "traind/v1/job.pb.h"

namespace SQLite {
class Database;
}

namespace traind {

// Brings the database to this program's schema, one transaction for each version, and makes its commits durable.
// A database from a newer program is refused before anything is written.
void migrate(SQLite::Database& database);

// Sets the column by which a job's validated checkpoints are ranked: higher is better, and NULL is unranked.
void record_merit(SQLite::Database& database, const v1::Job& job, const v1::Checkpoint& checkpoint);

}  // namespace traind
