#pragma once

#include <filesystem>
#include <fstream>
#include <string>

#include "proto/json.h"
#include "server/store/manifest.h"

namespace traind {

// A folder that passes the daemon's checks. For the optimiser's state, it has a file that holds the step.
inline void write_stand_in_checkpoint(const std::filesystem::path& folder, int step, const std::string& weights) {
  std::filesystem::create_directories(folder);
  internal::Manifest manifest;
  manifest.mutable_cursor()->set_step(step);
  for (const auto& [name, text] : {std::pair(kWeightsFile, weights), std::pair(kOptimizerFile, std::to_string(step))}) {
    std::ofstream(folder / name) << text;
    internal::StoredFile& file = *manifest.add_files();
    file.set_name(name);
    file.set_bytes(std::ssize(text));
    file.set_xxh3(xxh3_of(folder / name));
  }
  std::ofstream(folder / kManifestFile) << to_json(manifest);
}

}  // namespace traind
