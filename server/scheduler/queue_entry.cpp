#include "server/scheduler/queue_entry.h"

#include "proto/job_state.h"

namespace traind {

// A job that an earlier version stored may lack `devices` and `nodes`.
QueueEntry queue_entry(const v1::Job& job, int64_t sequence, int64_t turn) {
  QueueEntry entry{.id = job.id(),
                   .priority = job.spec().priority(),
                   .sequence = sequence,
                   .bytes = job.planned_bytes(),
                   .host_bytes = job.planned_host_bytes(),
                   .gpu_model = job.gpu_model(),
                   .min_bytes = job.min_bytes(),
                   .devices = std::max(job.spec().devices(), 1),
                   .nodes = std::max(job.spec().nodes(), 1),
                   .owner = job.owner(),
                   .is_preemptible = is_preemptible(job.spec()),
                   .turn = turn};
  if (job.step() == 0) return entry;
  for (const v1::Rank& rank : job.ranks()) entry.home.push_back(rank.device());
  return entry;
}

}  // namespace traind
