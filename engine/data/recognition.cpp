#include "engine/data/recognition.h"

#include "base/error.h"
#include "base/path_pattern.h"

namespace traind {

namespace fs = std::filesystem;

std::string literal_part_of(const Source& source, const fs::path& path) {
  return literal_part(path, [&](const std::string& part) {
    try {
      source.is_folder(part);
      return true;
    } catch (const Error& error) {
      // A long list in braces is too long for a name.
      if (error.code() != ErrorCode::kNotFound && error.code() != ErrorCode::kInvalidArgument) throw;
      return false;
    }
  });
}

bool is_pattern(const Source& source, const fs::path& path) { return literal_part_of(source, path) != path.native(); }

bool is_recognised_by(const FormatDef& format, const Source& source, const fs::path& path) {
  return format.reads_files() && (format.takes_patterns || !is_pattern(source, path)) &&
         format.recognises(source, path);
}

}  // namespace traind
