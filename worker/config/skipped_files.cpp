#include "worker/config/skipped_files.h"

#include "base/utf8.h"

namespace traind {

bool SkippedFiles::add(const SkippedFile& file) {
  return reasons_.emplace(escaped_utf8(file.path), file.reason).second;
}

std::string SkippedFiles::summary() const {
  constexpr int kExamples = 3;
  std::string examples;
  int shown = 0;
  for (const auto& [path, reason] : reasons_) {
    examples += shown == 0 ? "" : ", ";
    if (shown++ == kExamples) {
      examples += "and more";
      break;
    }
    examples += fmt::format("{} ({})", path, reason);
  }
  return fmt::format("{} of {} files cannot be read: {}", count(), files_, examples);
}

void SkippedFiles::check_limit(ErrorCode code) const {
  if (count() * 100 > files_) fail(code, "{}. That is over 1%; repair or remove them", summary());
}

}  // namespace traind
