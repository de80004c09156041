#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"

namespace traind {

// Where a data set's bytes come from. Formats read through this alone, so they work with any kind. Thread-safe.
// A path that is not there throws kNotFound, and one that the job may not read kPermissionDenied.
class Source {
 public:
  enum class Kind { kFile, kFolder, kBrokenLink };
  struct Entry {
    std::string name;
    Kind kind;
    int64_t bytes;
  };

  // Opens many files of one folder more quickly than Source::open. For one thread.
  class Folder {
   public:
    virtual ~Folder() = default;
    // `name` has no slash. Gives nothing on any failure, and Source::open then gives the file or the reason.
    virtual std::optional<File> open(const char* name) const = 0;
  };

  enum class Absence { kDeleted, kBrokenLink, kOutOfReach };

  virtual ~Source() = default;

  // A handle on the same source, for a data set to keep.
  virtual std::shared_ptr<const Source> share() const = 0;

  // Whether each read of `path` may cross a network, so that reads are best few, long and many at a time.
  virtual bool is_remote(const std::filesystem::path& /*path*/) const { return false; }
  // Reads this part of a remote file now. While the result lives, reads within that part come from memory.
  virtual std::shared_ptr<const void> prefetch(const std::filesystem::path& /*path*/, int64_t /*offset*/,
                                               int64_t /*bytes*/) const {
    return nullptr;
  }
  // The memory that it needs for what has been asked of it so far: listings, connections and buffers.
  virtual int64_t bytes() const { return 0; }

  virtual bool is_folder(const std::filesystem::path& path) const = 0;
  // Refuses anything but a regular file.
  virtual File open(const std::filesystem::path& path) const = 0;
  virtual std::unique_ptr<Folder> open_folder(const std::filesystem::path& path) const = 0;

  // Gives a folder's entries one by one, in no order, with links followed and without hidden entries.
  virtual void visit(const std::filesystem::path& folder, const std::function<void(Entry)>& take) const = 0;
  // The same entries, sorted by name.
  std::vector<Entry> list(const std::filesystem::path& folder) const {
    std::vector<Entry> entries;
    visit(folder, [&](Entry entry) { entries.push_back(std::move(entry)); });
    std::ranges::sort(entries, {}, &Entry::name);
    return entries;
  }

  // Why `file` was not found. It is out of reach if `set`, a folder above it, was moved or unmounted, even for a
  // moment.
  virtual Absence why_absent(const std::filesystem::path& file, const std::filesystem::path& set) const = 0;
};

}  // namespace traind
