#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"

namespace traind {

// The folders that a job may read from. Every file that a user names is opened here. What is checked is where the
// opened descriptor really is, so neither `..` nor a link, even one swapped in meanwhile, leads outside. Thread-safe.
class DataRoots {
 public:
  enum class Kind { kFile, kFolder, kBrokenLink };
  struct Entry {
    std::string name;
    Kind kind;
    int64_t bytes;
  };

  // Opens many files of one folder quickly, as only the folder's place is checked.
  class Folder {
   public:
    Folder(const DataRoots& roots, const std::filesystem::path& path);
    // For a name that `visit` has given. Empty for a link, for what is no regular file, and on any failure;
    // DataRoots::open then gives the file or the reason.
    std::optional<File> open(const char* name) const;

   private:
    File place_;
  };

  explicit DataRoots(const std::vector<std::filesystem::path>& roots);

  // Refuses anything but a regular file.
  File open(const std::filesystem::path& path) const;

  // Sorted by name, with links followed and without hidden entries. Refuses a folder that holds a FIFO, a device or a
  // link that leaves the roots.
  std::vector<Entry> list(const std::filesystem::path& folder) const;
  // The same entries one by one, in no order, for a folder that may hold millions.
  void visit(const std::filesystem::path& folder, const std::function<void(Entry)>& take) const;

 private:
  File locate(const std::filesystem::path& path) const;
  void require_inside(const std::filesystem::path& named, const std::filesystem::path& real) const;

  std::vector<std::filesystem::path> roots_;
};

}  // namespace traind
