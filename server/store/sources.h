#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "server/account.h"
#include "server/store/state_folder.h"
#include "server/store/upload_owners.h"
#include "traind/internal/worker.pb.h"

namespace traind {

// What a job starts from, in a folder of its own: hard links to other jobs' checkpoints, the indexes of its shards
// and, until the job exists, its copy of model.onnx.
struct Sources {
  static constexpr const char* kWeights = "weights";
  static constexpr const char* kResumeFrom = "resume_from";
  static constexpr const char* kIndexes = "indexes";
  static constexpr const char* kModel = "model";

  // The folder has no entries if the job has no sources.
  std::filesystem::path folder;
  std::vector<std::string> job_ids;
};

// The folders to give a worker of `owner`: the cache, the uploads, and the linked checkpoints in `sources`.
inline internal::Folders worker_folders(const StateFolder& state, const std::string& owner,
                                        const std::filesystem::path& sources = {}) {
  const auto linked = [&](const char* name) {
    return !sources.empty() && std::filesystem::exists(sources / name) ? (sources / name).string() : "";
  };
  internal::Folders folders;
  folders.set_cache(state.cache());
  folders.set_cache_limit_bytes(state.data_cache().limit_bytes);
  folders.set_uploads(owner == kAdminName ? state.uploads() : state.uploads() / kUploadOwnersFolder / owner_key(owner));
  folders.set_weights(linked(Sources::kWeights));
  folders.set_resume_from(linked(Sources::kResumeFrom));
  if (!sources.empty()) folders.set_indexes(sources / Sources::kIndexes);
  if (owner != kAdminName) {
    for (const std::filesystem::path& secret : state.secrets()) folders.add_hidden(secret);
  }
  return folders;
}

}  // namespace traind
