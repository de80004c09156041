#pragma once

// A request to a bucket takes tens of milliseconds, so a scan keeps many of them in flight.

#include <mutex>

#include "engine/data/dataset.h"
#include "engine/data/source.h"

namespace traind {

// A source's own memory has room for this many threads that read a little each.
inline constexpr int kRemoteReaders = 64;

// Whether its samples are fetched from a bucket.
bool is_remote(const Dataset& dataset);

// For a scan that reads many small files, in order or nearly so. Does nothing for local files. Thread-safe.
class FilesAhead {
 public:
  // `path_of` may give an empty path, for a file that will not be read. `source` must outlive this.
  FilesAhead(const Source& source, int64_t count, std::function<std::filesystem::path(int64_t)> path_of)
      : source_(source), count_(count), path_of_(std::move(path_of)) {}

  // Returns once the start of this file is in memory, having fetched those that follow along with it. What cannot be
  // read is left for the reader to find.
  void reach(int64_t index);

 private:
  const Source& source_;
  const int64_t count_;
  const std::function<std::filesystem::path(int64_t)> path_of_;
  std::mutex mutex_;
  int64_t end_ = 0;
  std::vector<std::shared_ptr<const void>> held_;
  // The batch before, which other threads may still be reading.
  std::vector<std::shared_ptr<const void>> earlier_;
};

}  // namespace traind
