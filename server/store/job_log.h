#pragma once

#include <cstdint>
#include <filesystem>
#include <mutex>
#include <string_view>

#include "base/file.h"

namespace traind {

// Appends to a job's log file, up to a limit. Thread-safe. What cannot be written is dropped: a log never ends a job.
class JobLog {
 public:
  static constexpr int64_t kMaxBytes = 64 << 20;

  explicit JobLog(const std::filesystem::path& path);

  void append(std::string_view text);

 private:
  std::mutex mutex_;
  File file_;
  int64_t bytes_;
};

}  // namespace traind
