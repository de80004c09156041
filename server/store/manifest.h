#pragma once

#include <filesystem>
#include <string>

#include "traind/internal/manifest.pb.h"

// Reads and checks a checkpoint's folder. Damage is thrown as kDataLoss, with what is wrong. Any other error, such as
// a lack of descriptors, says nothing about the checkpoint.
namespace traind {

inline constexpr const char* kManifestFile = "manifest.json";
inline constexpr const char* kWeightsFile = "model.safetensors";
inline constexpr const char* kOptimizerFile = "optimizer.safetensors";

// The file's 64-bit XXH3 checksum in hexadecimal, as manifests store it.
std::string xxh3_of(const std::filesystem::path& file);

internal::Manifest read_manifest(const std::filesystem::path& folder);

// Which of a checkpoint's files matter: all but the optimiser's, or all.
enum class CheckpointPart { kWeights, kWhole };

inline bool is_in(CheckpointPart part, const std::string& file) {
  return part == CheckpointPart::kWhole || file != kOptimizerFile;
}

// Compares the files with the manifest's sizes and checksums.
void verify_files(const std::filesystem::path& folder, const internal::Manifest& manifest, CheckpointPart part);

}  // namespace traind
