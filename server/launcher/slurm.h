#pragma once

// Slurm's own commands, which must be on the PATH. Each has a deadline, and throws kUnavailable with what it printed if
// it fails. No shell sees their arguments.

#include <cstdint>
#include <string>
#include <vector>

namespace traind::slurm {

// The most CPUs and the most memory that any node has.
struct NodeSize {
  int64_t cpus = 1;
  int64_t memory_bytes = 0;  // 0 where Slurm has not been told.
};
NodeSize largest_node();

// Runs sbatch, and returns Slurm's id for the job.
std::string submit(const std::vector<std::string>& sbatch_arguments);

struct JobState {
  std::string name;    // "PENDING", "RUNNING", "CANCELLED" and so on; empty once Slurm has forgotten the job.
  std::string reason;  // "Resources", "None".

  bool is_waiting() const;
  bool has_ended() const;
};
JobState state_of(const std::string& id);

// Harmless if no such job is left.
void cancel_by_name(const std::string& name);

}  // namespace traind::slurm
