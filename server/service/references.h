#pragma once

#include "server/scheduler/scheduler.h"

namespace traind {

// The ID of job://ID[@STEP]. Empty for any other text.
std::string referenced_job(const std::string& reference);

// Pins the checkpoints that a spec names as job://ID[@STEP], by hard links in a folder that lasts as long as this
// object. The planner also copies model.onnx and the indexes of shards into that folder.
class References {
 public:
  // Rewrites each reference in `spec` to name its step. Throws if one names no sound checkpoint.
  References(v1::JobSpec& spec, const Components& components, Scheduler& scheduler);

  const Sources& sources() const { return sources_; }
  // Warnings about the referenced checkpoints, for the new job.
  const std::vector<std::string>& warnings() const { return warnings_; }

 private:
  std::string pin(const std::string& reference, std::string_view field, const char* link_name, CheckpointPart part);

  const Components& components_;
  Scheduler& scheduler_;
  Workspace workspace_;
  Sources sources_;
  std::vector<std::string> warnings_;
};

}  // namespace traind
