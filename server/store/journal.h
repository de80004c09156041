#pragma once

namespace SQLite {  // NOLINT(readability-identifier-naming)
class Database;
}

namespace traind {

// WAL keeps its index in mapped memory, which a shared file system does not keep coherent. There, the database gets a
// rollback journal, and what an earlier WAL holds is moved into it.

// Call this before anything is read through a connection that will choose the journal.
void prepare_journal(SQLite::Database& database);
void choose_journal(SQLite::Database& database);

}  // namespace traind
