#pragma once

#include <filesystem>
#include <string>

namespace traind {

// A new private folder among the temporary files, which is removed with its contents when this object goes.
class ScratchFolder {
 public:
  explicit ScratchFolder(const std::string& prefix);
  ScratchFolder(const ScratchFolder&) = delete;
  ~ScratchFolder();

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace traind
