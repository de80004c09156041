#pragma once

#include <filesystem>

#include "base/data_cache.h"
#include "engine/data/roots.h"
#include "traind/internal/worker.pb.h"

namespace traind {

// Where the things that a spec names are to be found.
struct Locations {
  DataRoots roots;
  // Where relative paths start.
  std::filesystem::path base;
  internal::Folders folders;
  // The job's own checkpoint, once it has one. Then model.weights and resume_from are not read: they may be gone.
  std::filesystem::path own_checkpoint;
  // The job does not exist yet, so it has no copy of model.onnx.
  bool is_submission = false;
  // Puts noise of the same types in the data's place. The spec must have been resolved, and have no validation set.
  bool stand_in_data = false;
  // Only training reads its photos often enough to keep them.
  bool caches_photos = false;

  DataCache cache() const { return {folders.cache(), folders.cache_limit_bytes()}; }
};

// All that a worker may read for a job: the local roots, uploads and buckets.
DataRoots open_roots(const std::vector<std::filesystem::path>& roots, const internal::Folders& folders);

// For a message with `data_roots` and `folders`.
template <typename Task>
Locations locations_of(const Task& task) {
  return {.roots = open_roots({task.data_roots().begin(), task.data_roots().end()}, task.folders()),
          .folders = task.folders()};
}

}  // namespace traind
