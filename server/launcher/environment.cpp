#include "server/launcher/environment.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <initializer_list>
#include <string_view>

#include "base/cores.h"

namespace traind {
namespace {

using Words = std::initializer_list<std::string_view>;

std::string upper_name(std::string_view entry) {
  std::string name(entry.substr(0, entry.find('=')));
  std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::toupper(letter); });
  return name;
}

bool starts_with_any(std::string_view text, Words starts) {
  return std::ranges::any_of(starts, [&](std::string_view start) { return text.starts_with(start); });
}

bool may_be_secret(std::string_view entry) {
  if (starts_with_any(entry, {"SLURM_", "SBATCH_"})) return false;
  const std::string name = "_" + upper_name(entry);
  const auto is_in_name = [&](std::string_view word) { return name.find(word) != std::string::npos; };
  return std::ranges::any_of(Words{"TOKEN", "SECRET", "PASSW", "CREDENTIAL", "WEBHOOK", "_KEY", "APIKEY"},
                             is_in_name) ||
         entry.find("://") != std::string_view::npos;
}

bool is_for_workers(std::string_view entry) {
  return starts_with_any(entry, {"AWS_", "GOOGLE_", "CLOUDSDK_", "GCE_", "STORAGE_EMULATOR_HOST=", "HF_"}) ||
         upper_name(entry).ends_with("_PROXY");
}

// A user's filters would hide our jobs from Slurm's commands. The memory of a job that the daemon itself runs in would
// conflict with that of the jobs that it submits.
bool misleads_slurm(std::string_view entry) {
  return starts_with_any(entry, {"SINFO_", "SQUEUE_", "SCANCEL_", "SLURM_MEM_PER_"});
}

}  // namespace

Environment child_environment() {
  Environment kept;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    // The systemd unit has the daemon's flags in TRAIND_OPTIONS, and they may name webhooks.
    if (!starts_with_any(*entry, {"TRAIND_TOKEN=", "TRAIND_OPTIONS="})) kept.emplace_back(*entry);
  }
  // By default OpenMP's threads spin for milliseconds at each kernel's end. Beside any other busy program, that takes
  // the core from the very thread that they wait for. It reads this only at start-up, and the user's own entry comes
  // first.
  kept.emplace_back("GOMP_SPINCOUNT=2000");
  return kept;
}

Environment worker_environment(int cores) {
  Environment entries = child_environment();
  entries.insert(entries.begin(), fmt::format("{}={}", kCoresVariable, cores));
  return entries;
}

Environment slurm_environment() {
  Environment entries = child_environment();
  std::erase_if(entries, [](const std::string& entry) { return may_be_secret(entry) || misleads_slurm(entry); });
  return entries;
}

Environment rank_secrets() {
  Environment entries = child_environment();
  std::erase_if(entries, [](const std::string& entry) { return !may_be_secret(entry) || !is_for_workers(entry); });
  return entries;
}

}  // namespace traind
