#pragma once

#include <filesystem>

#include "engine/checkpoint/safetensors.h"
#include "engine/runtime/state.h"
#include "traind/internal/worker.pb.h"
#include "worker/artifacts/manifest.h"
#include "worker/config/recipe.h"

namespace traind {

// The model file holds the moving averages, where there are any, as they are what a model is used with. For the
// same reason, its head has any scale of the targets folded in, and its weights have LoRA's factors merged in. The
// optimiser's file holds what they were made from.

// A checkpoint that has been handed to the system, and is not yet durable. The page cache is its snapshot of the state,
// so it takes none of the worker's memory. Its folder goes with it unless it was sealed.
class CheckpointDraft {
 public:
  // Writes the tensors into the new `folder`, one at a time. `manifest` brings the job's id, the cursor, the kernel
  // choices and any validation. Throws if a value is not finite.
  CheckpointDraft(const std::filesystem::path& folder, internal::Manifest manifest, const Recipe& recipe,
                  const State& state);

  int32_t step() const { return manifest_.cursor().step(); }

  // Syncs the tensors, adds the manifest, and syncs that and the folder. Call it once, from any thread.
  internal::StagedCheckpoint seal();

 private:
  struct NewFolder {
    explicit NewFolder(std::filesystem::path folder);
    NewFolder(const NewFolder&) = delete;
    ~NewFolder();

    const std::filesystem::path path;
    bool stays = false;
  };

  NewFolder folder_;
  internal::Manifest manifest_;
  std::map<std::string, SafetensorsWriter> unfinished_;  // By the file's name.
  std::optional<File> inventory_;
};

// Refuses a checkpoint whose classes the data no longer has.
void check_classes(const internal::Manifest& manifest, const Recipe& recipe);

// Refuses the job's own checkpoint if a set's samples were added to, renamed or edited since. Else gives the sets
// the fingerprints that they had.
void check_samples(const std::filesystem::path& folder, const Recipe& recipe);

// Where a job starts that has resume_from, whose checkpoint is `folder`: at the same epoch, with no best validation
// yet. Refuses a checkpoint that lacks what `table` needs, or that leaves the job nothing to do.
internal::Cursor resume_from_cursor(const std::filesystem::path& folder, const Recipe& recipe, const StateTable& table,
                                    Warnings& warnings);

// Overwrites `state`, but for what resume_from_cursor lets a checkpoint lack.
void read_state(const std::filesystem::path& folder, State& state);

}  // namespace traind
