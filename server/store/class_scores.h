#pragma once

#include <string>

#include "traind/v1/job.pb.h"

namespace SQLite {
class Database;
}

// A validation's scores for each class may take most of a mebibyte. So they have a table of their own, which only
// Store::add_class_scores() reads, and no job, checkpoint or history holds them in the database or in memory.
namespace traind {

v1::Validation without_class_scores(v1::Validation validation);

// Stores the classes of `validation`. Deletes the job's others, except those that it may yet show: the latest two, and
// for each checkpoint the latest up to its step.
void store_class_scores(SQLite::Database& database, const std::string& id, const v1::Validation& validation);

}  // namespace traind
