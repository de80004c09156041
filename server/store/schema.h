#pragma once

namespace SQLite {
class Database;
}

namespace traind {

// Brings the database to this program's schema, one transaction for each version, and makes its commits durable.
// A database from a newer program is refused before anything is written.
void migrate(SQLite::Database& database);

}  // namespace traind
