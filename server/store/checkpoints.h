#pragma once

#include <filesystem>
#include <mutex>
#include <string>
#include <vector>

#include "base/file.h"
#include "server/store/state_folder.h"
#include "server/store/store.h"
#include "traind/internal/worker.pb.h"

namespace traind {

// Keeps checkpoint folders and their index in step: a folder is whole before its row exists, and outlives the row.
// Thread-safe, as long as one thread at a time changes one job's checkpoints.
class Checkpoints {
 public:
  Checkpoints(const StateFolder& folder, Store& store) : folder_(folder), store_(store) {}

  // Moves the staged folder into place and indexes it. If this throws, the previous checkpoint is still the latest.
  // A step that is already published stays as it is.
  void publish(const std::string& id, const internal::StagedCheckpoint& staged);

  // Deletes what keep_last and keep_best do not keep, and folders that a kill left without a row.
  // The latest checkpoint always stays.
  void prune(const std::string& id, const v1::JobSpec& spec);

  // Oldest first.
  std::vector<v1::Checkpoint> list(const std::string& id) const;

  // `choice` is as in ExportWeightsRequest. The file stays readable if its checkpoint is pruned meanwhile.
  File open_weights(const v1::Job& job, const std::string& choice) const;

 private:
  std::filesystem::path path(const std::string& id, int32_t step) const;

  const StateFolder& folder_;
  Store& store_;
  // Held while rows are removed, and from choosing a row until its file is open.
  mutable std::mutex removal_mutex_;
};

}  // namespace traind
