#include "server/store/job_log.h"

#include <fcntl.h>

#include "base/error.h"
#include "server/log.h"

namespace traind {

JobLog::JobLog(const std::filesystem::path& path)
    : file_(File::open(path, O_WRONLY | O_CREAT | O_APPEND)), bytes_(file_.size()) {}

void JobLog::append(std::string_view text) {
  constexpr std::string_view kNotice = "\ntraind: the log has reached its limit; the rest is dropped\n";
  constexpr int64_t kMaxText = kMaxBytes - std::ssize(kNotice);
  const std::lock_guard lock(mutex_);
  if (bytes_ > kMaxText) return;
  std::string kept(text.substr(0, kMaxText - bytes_));
  if (kept.size() < text.size()) kept += kNotice;
  try {
    file_.write(std::as_bytes(std::span(kept)));
    bytes_ += std::ssize(kept);
  } catch (const Error& error) {
    log_warning("{}; the rest of this attempt's log is dropped", error.what());
    bytes_ = kMaxBytes;
  }
}

}  // namespace traind
