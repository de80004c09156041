#pragma once

#include <algorithm>
#include <string_view>

#include "proto/job_state.h"
#include "proto/timestamp.h"
#include "server/strings.h"
#include "traind/v1/job.pb.h"

namespace traind {

inline void set_planned_amounts(v1::Job& job, const v1::Plan& plan) {
  job.set_total_steps(plan.total_steps());
  job.set_planned_bytes(plan.peak_bytes());
  job.set_planned_host_bytes(plan.host_bytes());
  job.set_min_bytes(plan.min_bytes());
  *job.mutable_input_extensions() = plan.input_extensions();
  job.set_predicts_masks(plan.predicts_masks());
  job.set_predicts_boxes(plan.predicts_boxes());
  *job.mutable_input_names() = plan.input_names();
  if (plan.phases().empty()) return;
  job.set_train_samples(plan.phases(0).train_samples());
  job.set_validation_samples(plan.phases(0).validation_samples());
}

// Returns false if the job has that warning already. At the limit, the oldest warning of the later half is dropped: the
// first ones are about the job's spec and data, and the log has them all.
inline bool add_warning(v1::Job& job, std::string_view text) {
  constexpr int kMostWarnings = 64;
  const std::string warning = as_message(text);
  if (std::ranges::find(job.warnings(), warning) != job.warnings().end()) return false;
  if (job.warnings_size() >= kMostWarnings) job.mutable_warnings()->DeleteSubrange(kMostWarnings / 2, 1);
  job.add_warnings(warning);
  return true;
}

// Whether the job has ended and cannot be resumed.
inline bool is_final(const v1::Job& job) { return has_ended(job) && job.state() != v1::JOB_STATE_FAILED; }

// Moves a job to a state in which it has no worker, and clears what only holds while it has one.
inline void set_stopped(v1::Job& job, v1::JobState state, std::string_view reason) {
  job.set_state(state);
  job.set_reason(as_message(reason));
  job.clear_eta_seconds();
  job.clear_samples_per_second();
  job.clear_data_wait();
  const auto hand_back = [](v1::MemoryUsage& memory) {
    memory.clear_allocated_bytes();
    memory.clear_cached_bytes();
    memory.clear_resident_bytes();
  };
  hand_back(*job.mutable_memory());
  for (v1::Rank& rank : *job.mutable_ranks()) hand_back(*rank.mutable_memory());
  job.clear_end_time();
  if (has_ended(job)) *job.mutable_end_time() = timestamp_now();
}

inline void set_cancelled(v1::Job& job) { set_stopped(job, v1::JOB_STATE_CANCELLED, "cancelled on request"); }
inline void set_paused(v1::Job& job) { set_stopped(job, v1::JOB_STATE_PAUSED, "paused on request"); }

}  // namespace traind
