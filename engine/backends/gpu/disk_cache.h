#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace traind::gpu {

// Values that are slow to make, in a folder that any number of threads and processes may share. It never fails: an
// entry that is damaged or cannot be read is absent, and one that cannot be written is not kept.
class DiskCache {
 public:
  // With an empty path, it keeps nothing.
  explicit DiskCache(std::filesystem::path folder) : folder_(std::move(folder)) {}

  std::optional<std::string> find(std::string_view key) const;
  void store(std::string_view key, std::string_view value) const;

 private:
  std::filesystem::path folder_;
};

}  // namespace traind::gpu
