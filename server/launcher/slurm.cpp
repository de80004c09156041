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

}  // namespace

NodeSize largest_node() {
  NodeSize largest;
  std::istringstream lines(output_of({"sinfo", "--noheader", "--exact", "--format=%c %m"}, kDeadline));
  for (std::string line; std::getline(lines, line);) {
    int64_t cpus = 0;
    int64_t mebibytes = 0;
    std::istringstream(line) >> cpus >> mebibytes;
    largest.cpus = std::max(largest.cpus, cpus);
    if (mebibytes > 1) largest.memory_bytes = std::max(largest.memory_bytes, mebibytes << 20);  // 1 is the default.
  }
  return largest;
}

std::string submit(const std::vector<std::string>& sbatch_arguments) {
  std::vector<std::string> command{"sbatch", "--parsable"};
  command.insert(command.end(), sbatch_arguments.begin(), sbatch_arguments.end());
  const std::string printed = trimmed(output_of(std::move(command), kDeadline));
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
    printed = trimmed(output_of({"squeue", "--noheader", "--states=all", "--format=%T %r", "--jobs=" + id}, kDeadline));
  } catch (const Error& error) {
    if (std::string_view(error.what()).find("Invalid job id") == std::string_view::npos) throw;
  }
  const std::string line = printed.substr(printed.rfind('\n') + 1);
  return {line.substr(0, line.find(' ')), line.substr(line.find(' ') + 1)};
}

void cancel_by_name(const std::string& name) { output_of({"scancel", "--quiet", "--name=" + name}, kDeadline); }

}  // namespace traind::slurm
