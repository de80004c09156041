#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "server/store/state_folder.h"
#include "traind/internal/worker.pb.h"

namespace traind {

// Other jobs' checkpoints that a job starts from. They are hard links, in a folder of the job's own.
struct Sources {
  static constexpr const char* kWeights = "weights";
  static constexpr const char* kResumeFrom = "resume_from";

  // Empty if there are none.
  std::filesystem::path folder;
  std::vector<std::string> job_ids;
};

// What a worker is told of the cache, and of the links in `sources`.
inline internal::Folders worker_folders(const StateFolder& state, const std::filesystem::path& sources = {}) {
  const auto linked = [&](const char* name) {
    return !sources.empty() && std::filesystem::exists(sources / name) ? (sources / name).string() : "";
  };
  internal::Folders folders;
  folders.set_cache(state.cache());
  folders.set_weights(linked(Sources::kWeights));
  folders.set_resume_from(linked(Sources::kResumeFrom));
  return folders;
}

}  // namespace traind
