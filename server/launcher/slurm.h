#pragma once

// Slurm's own commands, which must be on the PATH. Each has a deadline, and throws kUnavailable with what it printed if
// it fails. No shell sees their arguments, and their environment has no secrets.

#include <cstdint>
#include <string>
#include <vector>

namespace traind::slurm {

// Nodes of one partition that are alike.
struct NodeGroup {
  std::string partition;
  bool is_default = false;  // Of the partition.
  int64_t nodes = 0;
  int64_t cpus = 0;  // The most that the partition's jobs may take of a node.
  bool has_known_memory = false;
  bool has_gpus = false;
};
std::vector<NodeGroup> node_groups();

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
