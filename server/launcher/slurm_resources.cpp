#include "server/launcher/slurm_resources.h"

#include <algorithm>
#include <map>

#include "base/environment.h"
#include "base/error.h"
#include "server/launcher/slurm.h"

namespace traind::slurm {
namespace {

// A GPU's rank has no use for more: this is the most threads that a loader takes.
constexpr int64_t kMostCpusForGpu = 16;
// Extra memory to request, for srun and the batch script.
constexpr int64_t kSpareBytes = 64 << 20;

// The partitions that the job may go to, with commas between them. Empty for the default one. sbatch takes any unique
// start of a long option's name, and the last value counts.
std::string chosen_partitions(const std::vector<std::string>& options) {
  std::string chosen = environment_variable("SBATCH_PARTITION");
  for (size_t index = 0; index < options.size(); ++index) {
    const std::string& option = options[index];
    const std::string name = option.substr(0, option.starts_with("--") ? option.find('=') : 2);
    if (name != "-p" && !(name.starts_with("--part") && std::string_view("--partition").starts_with(name))) continue;
    if (name != option) {
      chosen = option.substr(name.size() + (name == "-p" ? 0 : 1));
    } else if (index + 1 < options.size()) {
      chosen = options[++index];
    }
  }
  return chosen;
}

// sbatch refuses --mem beside the other two options, and would put it before these variables.
bool operator_chose_memory(const std::vector<std::string>& options) {
  const auto is_set = [](const char* name) { return !environment_variable(name).empty(); };
  return std::ranges::any_of(options, [](const std::string& option) { return option.starts_with("--mem-per-"); }) ||
         is_set("SBATCH_MEM_PER_CPU") || is_set("SBATCH_MEM_PER_GPU") || is_set("SBATCH_MEM_PER_NODE");
}

// The most CPUs that the job can get on each of its nodes, whichever of the partitions it goes to.
int64_t cpus_per_node(std::vector<NodeGroup> groups, int64_t nodes) {
  std::ranges::sort(groups, std::greater(), &NodeGroup::cpus);
  std::map<std::string, int64_t> found_by_partition;
  int64_t cpus = 1;
  for (const NodeGroup& group : groups) {
    int64_t& found = found_by_partition[group.partition];
    if (found < nodes) cpus = group.cpus;
    found += group.nodes;
  }
  return cpus;
}

}  // namespace

std::vector<std::string> resources_for(const internal::TrainTask& task, const std::vector<std::string>& options) {
  const int devices = task.spec().devices();
  const bool on_gpus = task.device().has_gpu();
  const std::string partitions = chosen_partitions(options);
  std::vector<NodeGroup> groups = node_groups();
  std::erase_if(groups, [&](const NodeGroup& group) {
    const bool is_named = ("," + partitions + ",").find("," + group.partition + ",") != std::string::npos;
    return !(partitions.empty() ? group.is_default : is_named) || (on_gpus && !group.has_gpus);
  });

  const int64_t most_cpus = on_gpus ? kMostCpusForGpu : task.device().cores_size();
  const int64_t cpus = std::clamp<int64_t>(cpus_per_node(groups, task.spec().nodes()) / devices, 1, most_cpus);
  std::vector<std::string> resources{fmt::format("--nodes={}", task.spec().nodes()),
                                     fmt::format("--ntasks-per-node={}", devices),
                                     fmt::format("--cpus-per-task={}", cpus)};
  if (on_gpus) resources.push_back(fmt::format("--gres=gpu:{}", devices));
  if (std::ranges::any_of(groups, &NodeGroup::has_known_memory) && !operator_chose_memory(options)) {
    const int64_t each = on_gpus ? task.planned_host_bytes() : task.planned_bytes();
    resources.push_back(fmt::format("--mem={}M", (devices * each + kSpareBytes) >> 20));
  }
  return resources;
}

}  // namespace traind::slurm
