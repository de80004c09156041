#pragma once

#include <google/protobuf/util/time_util.h>

#include <algorithm>
#include <cctype>
#include <string>
#include <string_view>

#include "server/strings.h"
#include "traind/v1/job.pb.h"

namespace traind {

inline google::protobuf::Timestamp timestamp_now() { return google::protobuf::util::TimeUtil::GetCurrentTime(); }

inline bool has_ended(const v1::Job& job) {
  return job.state() == v1::JOB_STATE_SUCCEEDED || job.state() == v1::JOB_STATE_FAILED ||
         job.state() == v1::JOB_STATE_CANCELLED;
}

// "queued", "running" and so on.
inline std::string state_name(v1::JobState state) {
  std::string name = v1::JobState_Name(state).substr(std::string_view("JOB_STATE_").size());
  std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return name;
}

// Moves a job to a state in which it has no worker, and clears what only holds while it has one.
inline void set_stopped(v1::Job& job, v1::JobState state, std::string_view reason) {
  job.set_state(state);
  job.set_reason(as_message(reason));
  job.clear_eta_seconds();
  job.clear_samples_per_second();
  job.mutable_memory()->clear_allocated_bytes();
  job.mutable_memory()->clear_cached_bytes();
  job.mutable_memory()->clear_resident_bytes();
  if (has_ended(job)) *job.mutable_end_time() = timestamp_now();
}

}  // namespace traind
