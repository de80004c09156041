#include "server/store/journal.h"

#include <SQLiteCpp/Database.h>

#include <filesystem>

#include "base/host.h"

namespace traind {

void prepare_journal(SQLite::Database& database) {
  // In this mode, SQLite reads a WAL without mapping its index.
  if (is_on_shared_file_system(database.getFilename())) database.exec("PRAGMA locking_mode = EXCLUSIVE");
}

void choose_journal(SQLite::Database& database) {
  database.exec("PRAGMA synchronous = FULL");
  if (!is_on_shared_file_system(database.getFilename())) {
    database.exec("PRAGMA journal_mode = WAL");
    return;
  }
  // The exclusive lock goes with the next read.
  database.exec("PRAGMA journal_mode = TRUNCATE; PRAGMA locking_mode = NORMAL; SELECT count(*) FROM sqlite_master");
  std::filesystem::remove(database.getFilename() + "-shm");
}

}  // namespace traind
