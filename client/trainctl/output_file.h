#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "base/file.h"

namespace traind::trainctl {

// A file that appears whole or not at all. Until commit() returns, whatever was at the path is untouched; the
// destructor removes what was written.
class OutputFile {
 public:
  explicit OutputFile(const std::filesystem::path& path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(std::string_view bytes);
  // Returns the file's size.
  int64_t commit();

 private:
  std::filesystem::path path_;
  File partial_;
};

}  // namespace traind::trainctl
