#pragma once

#include <map>
#include <string>

#include "base/error.h"
#include "engine/data/dataset.h"

namespace traind {

// The files that a job could not read, each counted once.
class SkippedFiles {
 public:
  SkippedFiles() = default;
  // `files` is how many the job has in all.
  explicit SkippedFiles(int64_t files) : files_(files) {}

  // Returns whether the file is new.
  bool add(const SkippedFile& file);
  int64_t count() const { return std::ssize(reasons_); }
  // By path.
  const std::map<std::string, std::string>& reasons() const { return reasons_; }

  // The count, and a few examples.
  std::string summary() const;
  // Throws if they are over 1% of all files.
  void check_limit(ErrorCode code) const;

 private:
  int64_t files_ = 0;
  std::map<std::string, std::string> reasons_;
};

}  // namespace traind
