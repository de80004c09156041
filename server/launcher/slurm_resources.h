#pragma once

#include <string>
#include <vector>

#include "traind/internal/worker.pb.h"

namespace traind::slurm {

// The options with which sbatch asks for a job's nodes, CPUs, GPUs and memory. They suit the operator's `options`,
// which are to follow them. Asks Slurm for its nodes, and throws as its commands do.
std::vector<std::string> resources_for(const internal::TrainTask& task, const std::vector<std::string>& options);

}  // namespace traind::slurm
