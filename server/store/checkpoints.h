#pragma once

#include <filesystem>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"
#include "server/store/manifest.h"
#include "server/store/state_folder.h"
#include "server/store/store.h"
#include "traind/internal/worker.pb.h"

namespace traind {

// Keeps checkpoint folders and their index in step: a folder is whole before its row exists, and outlives the row.
// Thread-safe, as long as one thread at a time publishes and prunes one job's checkpoints.
//
// A checkpoint is verified before each use. If it is damaged and the next choice is sound, that one is used instead,
// and the damaged one leaves the index and is renamed to damaged-step-N. If none is sound, the call throws kDataLoss.
// If a folder cannot be opened, it throws OutOfReach. Neither failure changes anything, so a job that has had a
// checkpoint always has one.
class Checkpoints {
 public:
  // Called with a warning about a damaged checkpoint, with no lock held.
  using Warn = std::function<void(const std::string&)>;

  Checkpoints(const StateFolder& folder, Store& store) : folder_(folder), store_(store) {}

  // Moves the staged folder into place and indexes it. If this throws, the previous checkpoint is still the latest.
  // A step that is already published stays as it is.
  void publish(const std::string& id, const internal::StagedCheckpoint& staged);

  // Publishes the complete checkpoints that are newer than any in the index, as after a kill or with a database from a
  // back-up. A checkpoint in the last attempt's staging folder is skipped if it is ahead of the job's step, because its
  // history was never committed.
  void adopt(const v1::Job& job);

  // Deletes what keep_last and keep_best do not keep, and folders that a kill left without a row.
  // The latest checkpoint always stays.
  void prune(const std::string& id, const v1::JobSpec& spec);

  // Oldest first.
  std::vector<v1::Checkpoint> list(const std::string& id) const;

  // Whether the newest checkpoint's folder has all of its bytes, or the job has none. No file is read.
  bool has_latest_in_full(const std::string& id) const;

  // The checkpoint that the job goes on from, if it has one.
  std::optional<v1::Checkpoint> latest(const v1::Job& job, const Warn& warn);
  // `choice` is "best", "latest", a step, or empty for the best if any was validated and else the latest. The file
  // stays readable if its checkpoint is deleted meanwhile.
  File open_weights(const v1::Job& job, const std::string& choice, const Warn& warn);
  // Makes `target` a folder of hard links to the checkpoint's files, which retention and deletion then cannot take
  // away. Returns its step.
  int32_t link(const v1::Job& job, const std::string& choice, CheckpointPart part, const std::filesystem::path& target,
               const Warn& warn);
  // Takes a damaged checkpoint out of the index and renames its folder. Returns false, with nothing changed, if it is
  // the job's only checkpoint or its folder has gone.
  bool set_aside(const std::string& id, int32_t step, const std::string& damage, const Warn& warn);

 private:
  using Take = std::function<void(const std::filesystem::path&)>;

  std::filesystem::path path(const std::string& id, int32_t step) const;
  // Syncs the folder that holds `place`, and commits the checkpoint's row.
  void index(const std::string& id, const internal::StagedCheckpoint& staged, const std::filesystem::path& place);
  bool is_indexed(const std::string& id, int32_t step) const;
  // Calls `take` on the folder while nothing can remove it. False if it has just left the index.
  bool use(const std::string& id, int32_t step, CheckpointPart part, const Take& take);
  int32_t use_choice(const v1::Job& job, const std::string& choice, CheckpointPart part, const Warn& warn,
                     const Take& take);

  const StateFolder& folder_;
  Store& store_;
  // Held while rows are removed, and from seeing a row until its files are taken.
  std::mutex removal_mutex_;
};

// Throws kDataLoss, for a checkpoint that has no substitute.
[[noreturn]] void refuse_damaged(const std::string& id, int32_t step, const std::string& damage);

// Rebuilds the StagedCheckpoint that a worker would have sent for this folder and its manifest.
internal::StagedCheckpoint as_staged(const std::filesystem::path& folder, const internal::Manifest& manifest);

}  // namespace traind
