#pragma once

#include <optional>

#include "server/scheduler/scheduler.h"

namespace traind {

// The other jobs' checkpoints that a spec names as job://ID[@STEP]. They stay as they are while this object lives.
// Its folder also has room for a copy of model.onnx.
class References {
 public:
  // Rewrites each reference in `spec` to name its step. Throws if one names no sound checkpoint.
  References(v1::JobSpec& spec, const Facilities& facilities, Scheduler& scheduler);

  const Sources& sources() const { return sources_; }
  // What the job's owner should know of them.
  const std::vector<std::string>& warnings() const { return warnings_; }

 private:
  std::string pin(const std::string& reference, std::string_view field, const char* link_name, CheckpointPart part);

  const Facilities& facilities_;
  Scheduler& scheduler_;
  std::optional<Workspace> workspace_;
  Sources sources_;
  std::vector<std::string> warnings_;
};

}  // namespace traind
