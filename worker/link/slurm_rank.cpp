#include "worker/link/slurm_rank.h"

#include <fcntl.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <sstream>

#include "base/cgroup.h"
#include "base/cores.h"
#include "base/environment.h"
#include "base/file.h"
#include "base/text.h"
#include "worker/link/log.h"

namespace traind::slurm {
namespace {

std::optional<int64_t> count_in(const char* variable) { return parse_count(environment_variable(variable)); }

// The daemon asks for SIGUSR1 before the time limit, and the operator may choose SIGUSR2.
sigset_t end_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : {SIGUSR1, SIGUSR2, SIGTERM}) sigaddset(&signals, number);
  return signals;
}

// Slurm need not confine a task to the cores that it gives it. A node's ranks share its quota.
int64_t share_of_cores() {
  const int64_t given = count_in("SLURM_CPUS_PER_TASK").value_or(usable_cores());
  const std::optional<int> quota = cgroup_cores();
  const int64_t ranks = std::max<int64_t>(count_in("SLURM_NTASKS_PER_NODE").value_or(1), 1);
  return quota ? std::max<int64_t>(std::min(*quota / ranks, given), 1) : given;
}

}  // namespace

void prepare_rank(const std::filesystem::path& ticket_file) {
  const sigset_t signals = end_signals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::istringstream secrets(File::open(ticket_file.parent_path() / "secrets", O_RDONLY).read_all());
  for (std::string name, value; std::getline(secrets, name, '=') && std::getline(secrets, value, '\0');) {
    ::setenv(name.c_str(), value.c_str(), 1);
  }
  ::setenv(kCoresVariable, std::to_string(share_of_cores()).c_str(), 1);
}

void await_end(const std::function<void()>& stop) {
  const sigset_t signals = end_signals();
  while (true) {
    int number = 0;
    ::sigwait(&signals, &number);
    if (count_in("SLURM_PROCID") == 0) {
      log("SIG{} says that Slurm job {} is about to end, so the job checkpoints", ::sigabbrev_np(number),
          environment_variable("SLURM_JOB_ID"));
    }
    stop();
  }
}

std::optional<std::string> memory_shortfall(const internal::TrainTask& task) {
  const int64_t per_cpu = count_in("SLURM_MEM_PER_CPU").value_or(0);
  const int64_t mebibytes =
      per_cpu > 0 ? per_cpu * count_in("SLURM_CPUS_PER_TASK").value_or(1) : count_in("SLURM_MEM_PER_GPU").value_or(0);
  const int64_t planned = task.device().has_gpu() ? task.planned_host_bytes() : task.planned_bytes();
  if (mebibytes == 0 || mebibytes << 20 >= planned) return std::nullopt;
  return fmt::format("Slurm's --mem-per-{} gives each rank {}, and its plan takes {}, so Slurm may kill it; raise that",
                     per_cpu > 0 ? "cpu" : "gpu", format_bytes(mebibytes << 20), format_bytes(planned));
}

}  // namespace traind::slurm
