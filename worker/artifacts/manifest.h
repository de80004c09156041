#pragma once

#include <filesystem>

#include "traind/internal/manifest.pb.h"

namespace traind {

inline constexpr int kCheckpointFormat = 1;

// Throws kFailedPrecondition for a later format. Any other error means that the manifest is damaged. The result states
// the split, the preprocessing and the scores that an earlier traind only implied.
internal::Manifest read_manifest(const std::filesystem::path& checkpoint);

// Copies the keys that say how photos are decoded and cropped into what a checkpoint records.
void record_photo_keys(const v1::DataSpec& data, internal::Preprocessing& preprocessing);

}  // namespace traind
