#include "worker/plan/resources.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "engine/backends/gpu/known_devices.h"
#include "proto/field_rules.h"
#include "worker/plan/phase_planner.h"

namespace traind {
namespace {

// nnU-Net's default. A job without a budget or a time limit then gets the same network on most machines.
constexpr int64_t kUsualBytes = int64_t{8} << 30;

// Nominal rates of a narrow U-Net's step. They only size the network: the job times itself to find its steps.
constexpr double kFlopsPerCore = 80e9;
constexpr double kGrowthWithCores = 0.8;
constexpr double kShareOfGpuPeak = 0.1;
constexpr double kUnknownGpuFlops = 10e12;

double nominal_flops(const Machine& machine) {
  if (!machine.gpu) return kFlopsPerCore * std::pow(machine.cores, kGrowthWithCores);
  const gpu::KnownDevice* known = gpu::recognize_device(*machine.gpu);
  return known != nullptr ? kShareOfGpuPeak * known->peaks.matrix_teraflops * 1e12 : kUnknownGpuFlops;
}

int64_t peak_bytes(const Recipe& recipe, const Machine& machine, bool recomputes) {
  StateTable table;
  int64_t peak = 0;
  for (const Phase& phase : recipe.phases) {
    PhasePlanner planner(recipe, phase, *machine.target, table);
    Demand demand = planner.demand({});
    if (recomputes) demand.arena_bytes = planner.least_arena_bytes();
    peak = std::max(peak, footprint(demand, table, machine).peak_bytes());
  }
  return peak;
}

}  // namespace

Resources resources_of(const v1::JobSpec& job, const Machine& machine) {
  check_fields(job);
  // A margin is left for the daemon and the system.
  Resources resources{.bytes = machine.capacity_bytes - machine.capacity_bytes / 16,
                      .memory_source = "the device's memory",
                      .flops_per_second = nominal_flops(machine),
                      .peak_bytes = [&machine](const Recipe& recipe, bool recomputes) {
                        return peak_bytes(recipe, machine, recomputes);
                      }};
  if (job.memory().has_budget() && job.memory().budget() != "min") {
    const int64_t budget = parse_bytes(job.memory().budget());
    resources.bytes = std::min(budget, machine.capacity_bytes);
    if (budget <= machine.capacity_bytes) resources.memory_source = "memory.budget";
  } else if (!job.has_max_seconds() && resources.bytes > kUsualBytes) {
    resources.bytes = kUsualBytes;
    resources.memory_source = fmt::format("{}, as no memory.budget is given", format_bytes(kUsualBytes));
  }
  return resources;
}

}  // namespace traind
