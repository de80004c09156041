#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>

#include "base/file.h"

namespace traind {

// Parts of remote files that were fetched ahead, and wait in memory. Files are told apart by their paths.
// Thread-safe. Must be owned by a shared_ptr.
class HeldRanges : public std::enable_shared_from_this<HeldRanges> {
 public:
  // The same file, which reads from memory whatever lies within a held range.
  File over(File file);

  // Reads the range with one call, and holds it for as long as the result lives.
  std::shared_ptr<const void> hold(const File& file, int64_t offset, int64_t bytes);

  // The memory that holding such a range takes.
  static int64_t bytes_to_hold(int64_t bytes);

 private:
  class Range;
  class Overlay;

  std::shared_ptr<const Range> find(const std::string& path, int64_t offset, int64_t bytes) const;

  struct Entry {
    int64_t offset;
    int64_t bytes;
    std::weak_ptr<const Range> range;
  };

  mutable std::mutex mutex_;
  std::multimap<std::string, Entry> entries_;
};

}  // namespace traind
