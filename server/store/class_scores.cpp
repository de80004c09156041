#include "server/store/class_scores.h"

#include "server/store/statement.h"
#include "server/store/store.h"

namespace traind {

v1::Validation without_class_scores(v1::Validation validation) {
  // clear_classes() would keep their memory.
  google::protobuf::RepeatedPtrField<v1::ClassScores>().Swap(validation.mutable_classes());
  validation.clear_omitted_classes();
  return validation;
}

void store_class_scores(SQLite::Database& database, const std::string& id, const v1::Validation& validation) {
  if (validation.classes().empty()) return;
  Statement(database, "INSERT OR REPLACE INTO class_scores VALUES (?, ?, ?)").run(id, validation.step(), validation);
  // The second latest stays for a reader that took the job just before this commit.
  Statement(database, R"sql(
DELETE FROM class_scores WHERE job_id = ?1
  AND step NOT IN (SELECT step FROM class_scores WHERE job_id = ?1 ORDER BY step DESC LIMIT 2)
  AND step NOT IN (SELECT (SELECT coalesce(max(step), -1) FROM class_scores WHERE job_id = ?1 AND step <= saved.step)
                   FROM checkpoints AS saved WHERE job_id = ?1))sql")
      .run(id);
}

void Store::add_class_scores(v1::Job& job) const {
  const auto add = [&](v1::Validation& validation) {
    std::string encoded;  // It is parsed without the lock.
    {
      const std::lock_guard lock(reader_mutex_);
      Statement row(*reader_, "SELECT validation FROM class_scores WHERE job_id = ? AND step = ?", job.id(),
                    validation.step());
      if (row.next()) encoded = row[0].getString();
    }
    auto stored = decode<v1::Validation>(encoded);
    validation.mutable_classes()->Swap(stored.mutable_classes());
    validation.set_omitted_classes(stored.omitted_classes());
  };
  if (job.has_validation()) add(*job.mutable_validation());
  if (job.has_best_validation()) add(*job.mutable_best_validation());
}

}  // namespace traind
