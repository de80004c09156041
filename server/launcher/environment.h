#pragma once

// What child processes get of the daemon's environment.

#include <string>
#include <vector>

namespace traind {

// Entries of the form NAME=VALUE.
using Environment = std::vector<std::string>;

// All but the daemon's own secrets.
Environment child_environment();

// For a worker on this machine, with a share of so many cores.
Environment worker_environment(int cores);

// Slurm stores a job's environment, and its operators can read that. So this has no variable whose name suggests a
// secret, and none that holds a URL, as a webhook's or a proxy's can be a secret too.
Environment slurm_environment();

// What slurm_environment() lacks and a rank needs, to reach buckets and the hub.
Environment rank_secrets();

}  // namespace traind
