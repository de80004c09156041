#pragma once

#include <algorithm>
#include <cctype>
#include <string>
#include <string_view>

#include "traind/v1/job.pb.h"

namespace traind {

inline bool has_ended(const v1::Job& job) {
  return job.state() == v1::JOB_STATE_SUCCEEDED || job.state() == v1::JOB_STATE_FAILED ||
         job.state() == v1::JOB_STATE_CANCELLED;
}

// A spec that leaves it out, as those of older jobs do, is preemptible.
inline bool is_preemptible(const v1::JobSpec& spec) { return !spec.has_preemptible() || spec.preemptible(); }

// "queued", "running" and so on.
inline std::string state_name(v1::JobState state) {
  std::string name = v1::JobState_Name(state).substr(std::string_view("JOB_STATE_").size());
  std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return name;
}

}  // namespace traind
