#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace traind::gpu {

// Values that are slow to make, in a folder that any number of threads and processes may share. It never fails: an
// entry that is damaged or cannot be read is absent, and one that cannot be written is not kept.
class DiskCache {
 public:
  // Uses the folder `shelf` of `root`. With an empty root, it keeps nothing.
  DiskCache(const std::filesystem::path& root, std::string_view shelf) : folder_(root.empty() ? root : root / shelf) {}

  std::optional<std::string> find(std::string_view key) const;
  // Whether it was kept.
  bool store(std::string_view key, std::string_view value) const;

  // An entry that is written, and is stored by renaming one path to the other. A signal's handler can do that.
  struct Draft {
    std::filesystem::path from;
    std::filesystem::path to;
  };
  std::optional<Draft> draft(std::string_view key, std::string_view value) const;

 private:
  std::filesystem::path folder_;
};

}  // namespace traind::gpu
