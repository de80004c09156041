#pragma once

// What a worker does only when Slurm has started it.

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "traind/internal/worker.pb.h"

namespace traind::slurm {

// Call this before any thread starts. It adds the secrets that the daemon left beside the ticket to the environment,
// sets the rank's share of the cores, and keeps Slurm's signals for await_end().
void prepare_rank(const std::filesystem::path& ticket_file);

// Calls `stop` at each signal that the Slurm job is about to end.
[[noreturn]] void await_end(const std::function<void()>& stop);

// A warning, if the operator's --mem-per-cpu or --mem-per-gpu gives this rank less than its plan takes.
std::optional<std::string> memory_shortfall(const internal::TrainTask& task);

}  // namespace traind::slurm
