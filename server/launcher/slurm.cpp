#include "server/launcher/slurm.h"

#include <algorithm>
#include <array>
#include <sstream>

#include "base/error.h"
#include "base/text.h"
#include "server/launcher/process.h"

namespace traind::slurm {
namespace {

// Slurm's commands give up on a silent controller by themselves, after about half of this.
constexpr std::chrono::seconds kDeadline{30};

std::string run(std::vector<std::string> command) {
  return trimmed(output_of(std::move(command), kDeadline, slurm_environment()));
}

}  // namespace

std::vector<NodeGroup> node_groups() {
  std::vector<NodeGroup> groups;
  std::istringstream lines(run({"sinfo", "--noheader", "--all", "--exact", "--format=%P %D %c %B %m %G"}));
  for (std::string line; std::getline(lines, line);) {
    NodeGroup group;
    std::string partitions_cpus;  // Or "UNLIMITED".
    int64_t mebibytes = 0;
    std::istringstream fields(line);
    if (!(fields >> group.partition >> group.nodes >> group.cpus >> partitions_cpus >> mebibytes)) continue;
    group.is_default = group.partition.ends_with('*');
    if (group.is_default) group.partition.pop_back();
    group.cpus = std::min(group.cpus, parse_count(partitions_cpus).value_or(group.cpus));
    group.has_known_memory = mebibytes > 1;  // 1 is the default.
    std::string resources;
    fields >> resources;
    group.has_gpus = resources.find("gpu") != std::string::npos;
    groups.push_back(std::move(group));
  }
  return groups;
}

std::string submit(const std::vector<std::string>& sbatch_arguments) {
  std::vector<std::string> command{"sbatch", "--parsable"};
  command.insert(command.end(), sbatch_arguments.begin(), sbatch_arguments.end());
  const std::string printed = run(std::move(command));
  const std::string last_line = printed.substr(printed.rfind('\n') + 1);  // Warnings come first.
  std::string id = last_line.substr(0, last_line.find(';'));
  if (!parse_count(id)) fail(ErrorCode::kUnavailable, "sbatch gave no job id: {}", printed);
  return id;
}

bool JobState::is_waiting() const {
  return name == "PENDING" || name == "CONFIGURING" || (name == "RUNNING" && reason == "Prolog");
}

bool JobState::has_ended() const {
  constexpr std::array<std::string_view, 10> kEnds{"",       "BOOT_FAIL", "CANCELLED",     "COMPLETED", "DEADLINE",
                                                   "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"};
  return std::ranges::count(kEnds, name) > 0;
}

JobState state_of(const std::string& id) {
  std::string printed;
  try {
    printed = run({"squeue", "--noheader", "--states=all", "--format=%T %r", "--jobs=" + id});
  } catch (const Error& error) {
    if (std::string_view(error.what()).find("Invalid job id") == std::string_view::npos) throw;
  }
  const std::string line = printed.substr(printed.rfind('\n') + 1);
  return {line.substr(0, line.find(' ')), line.substr(line.find(' ') + 1)};
}

void cancel_by_name(const std::string& name) { run({"scancel", "--quiet", "--name=" + name}); }

}  // namespace traind::slurm
