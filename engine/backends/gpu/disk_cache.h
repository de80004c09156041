#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace traind::gpu {

// Values that are slow to make, in a folder that any number of threads and processes may share. It never fails: an
// entry that is damaged or cannot be read is absent, and one that cannot be written is not kept.
class DiskCache {
 public:
  // Uses the folder `subfolder` of `root`. With an empty root, it keeps nothing.
  DiskCache(const std::filesystem::path& root, std::string_view subfolder)
      : folder_(root.empty() ? root : root / subfolder) {}

  std::optional<std::string> find(std::string_view key) const;
  // Returns whether the value was stored.
  bool store(std::string_view key, std::string_view value) const;

  // An entry that is written but not yet visible. Renaming `from` to `to` commits it, which a signal handler can do.
  struct Draft {
    std::filesystem::path from;
    std::filesystem::path to;
  };
  std::optional<Draft> draft(std::string_view key, std::string_view value) const;

 private:
  std::filesystem::path folder_;
};

}  // namespace traind::gpu
