#pragma once

#include <google/protobuf/util/time_util.h>

#include <string_view>

#include "proto/job_state.h"
#include "server/strings.h"
#include "traind/v1/job.pb.h"

namespace traind {

inline google::protobuf::Timestamp timestamp_now() { return google::protobuf::util::TimeUtil::GetCurrentTime(); }

inline void set_planned_amounts(v1::Job& job, const v1::Plan& plan) {
  job.set_total_steps(plan.total_steps());
  job.set_planned_bytes(plan.peak_bytes());
  job.set_planned_host_bytes(plan.host_bytes());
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
