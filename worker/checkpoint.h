#pragma once

#include <filesystem>

#include "engine/runtime/state.h"
#include "traind/internal/manifest.pb.h"
#include "worker/spec/recipe.h"

namespace traind {

// Writes the new `folder`, a tensor at a time, syncs it and returns its size. `manifest` brings the job's id, the
// cursor, the kernel choices and any validation. Throws if a value is not finite. A failure leaves no folder.
int64_t write_checkpoint(const std::filesystem::path& folder, internal::Manifest manifest, const Recipe& recipe,
                         const Phase& phase, const State& state);

// Refuses a checkpoint of a later format, or one whose classes the data no longer has.
internal::Manifest read_manifest(const std::filesystem::path& folder, const Recipe& recipe);

// Replaces all of `state`.
void read_state(const std::filesystem::path& folder, State& state);

}  // namespace traind
