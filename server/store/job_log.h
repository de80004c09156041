#pragma once

#include <cstdint>
#include <filesystem>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "base/file.h"

namespace traind {

// Appends to a job's log file. At its limit, the file is replaced by one of half the size that has its start and its
// end. Thread-safe. What cannot be written is dropped: a log never ends a job.
class JobLog {
 public:
  static constexpr int64_t kMaxBytes = 64 << 20;

  explicit JobLog(const std::filesystem::path& path);

  void append(std::string_view text);

 private:
  void cut_middle();

  const std::filesystem::path path_;
  std::mutex mutex_;
  File file_;
  bool is_failing_ = false;
};

// Reads a job's log as it grows, and follows it from file to file. The log need not exist yet.
class LogReader {
 public:
  // A negative `offset` counts back from the log's present end.
  LogReader(std::filesystem::path path, int64_t offset);

  // The next bytes, at most 1 MiB. Empty at the log's present end.
  std::string read();
  // The offset of the next byte, in the file that is being read.
  int64_t offset() const { return offset_; }

 private:
  std::filesystem::path path_;
  std::optional<File> file_;
  int64_t offset_;
};

}  // namespace traind
