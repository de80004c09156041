#include "worker/plan/estimate.h"

#include <algorithm>

#include "engine/data/volumes/volume_set.h"
#include "engine/tasks/segmentation/sliding_windows.h"
#include "worker/config/defaults.h"
#include "worker/config/graphs.h"

namespace traind {
namespace {

// What well-tuned kernels are assumed to reach of a card's published peaks, and what each costs in a captured graph.
constexpr double kArithmeticShare = 0.5;
constexpr double kBandwidthShare = 0.75;
constexpr double kLaunchSeconds = 2e-6;

std::vector<gpu::KernelCount> kernels_of(const Program& program, const Machine& machine, gpu::Winner winner) {
  if (machine.gpu) return gpu::count_kernels(program, *machine.gpu, winner);
  std::vector<gpu::KernelCount> kernels;
  kernels.reserve(program.launches.size());
  for (const Launch& launch : program.launches) kernels.push_back({.bytes = launch.bytes()});
  return kernels;
}

const gpu::Peaks* peaks_of(const Machine& machine) {
  const gpu::KnownDevice* const known = machine.gpu ? gpu::recognize_device(*machine.gpu) : nullptr;
  return known != nullptr ? &known->peaks : nullptr;
}

v1::StepCost step_cost(const Phase& phase, const PhasePrograms& programs, const Machine& machine, gpu::Winner winner) {
  v1::StepCost cost;
  for (size_t index = 0; index < programs.training.size(); ++index) {
    const int64_t runs = runs_per_step(phase, index);
    const std::vector<gpu::KernelCount> kernels = kernels_of(programs.training[index].program, machine, winner);
    cost.set_kernels(cost.kernels() + runs * std::ssize(kernels));
    for (const gpu::KernelCount& kernel : kernels) cost.set_moved_bytes(cost.moved_bytes() + runs * kernel.bytes);
    if (const gpu::Peaks* const peaks = peaks_of(machine)) {
      cost.set_estimated_step_seconds(cost.estimated_step_seconds() + runs * roofline_seconds(kernels, *peaks));
    }
  }
  return cost;
}

// How often the busiest rank runs the validation's program. Ranks take whole volumes in turn.
int64_t validation_runs(const Feed& feed) {
  if (!feed.windows) return feed.batches_per_epoch();
  const auto& volumes = dynamic_cast<const VolumeSet&>(feed.samples.dataset());
  std::vector<int64_t> runs(feed.options.ranks);
  for (int64_t place = 0; place < feed.samples.size(); ++place) {
    runs[place % runs.size()] += SlidingWindows::batches(*feed.windows, volumes.label_layout(feed.samples[place]));
  }
  return std::ranges::max(runs);
}

// The validations that the ends of epochs bring within the phase's first `steps`.
int64_t validations_within(const Phase& phase, const v1::ValidationSpec& spec, int64_t steps) {
  if (!spec.has_every_epochs()) return 0;
  const int64_t before = std::max<int64_t>(phase.train.options.first_epoch, spec.skip_until_epoch() - 1);
  const int64_t last = phase.train.options.first_epoch + steps / phase.train.batches_per_epoch();
  return std::max<int64_t>(last / spec.every_epochs() - before / spec.every_epochs(), 0);
}

}  // namespace

double roofline_seconds(std::span<const gpu::KernelCount> kernels, const gpu::Peaks& peaks) {
  double seconds = 0;
  for (const gpu::KernelCount& kernel : kernels) {
    const double teraflops = kernel.uses_matrix_instructions ? peaks.matrix_teraflops : peaks.fp32_teraflops;
    const double arithmetic = kernel.flops / (kArithmeticShare * teraflops * 1e12);
    const double traffic = static_cast<double>(kernel.bytes) / (kBandwidthShare * peaks.gigabytes_per_second * 1e9);
    seconds += kLaunchSeconds + std::max(arithmetic, traffic);
  }
  return seconds;
}

void estimate_phase(const Phase& phase, const PhasePrograms& programs, const Machine& machine, v1::PhasePlan& plan) {
  const v1::StepCost cost = step_cost(phase, programs, machine, gpu::Winner::kOurs);
  plan.set_kernels(cost.kernels());
  plan.set_moved_bytes(cost.moved_bytes());
  plan.set_estimated_step_seconds(cost.estimated_step_seconds());
  if (machine.gpu) *plan.mutable_if_libraries_win() = step_cost(phase, programs, machine, gpu::Winner::kLibraries);

  const gpu::Peaks* const peaks = peaks_of(machine);
  if (peaks == nullptr || !phase.validation || !programs.evaluation) return;
  const double once = roofline_seconds(kernels_of(programs.evaluation->program, machine, gpu::Winner::kOurs), *peaks);
  plan.set_estimated_validation_seconds(validation_runs(*phase.validation) * once);
}

double estimate_job_seconds(const Recipe& recipe, const v1::Plan& plan, int64_t first_step) {
  const v1::ValidationSpec& validation = recipe.spec.validation();
  double seconds = recipe.total_steps == 0 ? plan.phases(0).estimated_validation_seconds() : 0;
  for (int index = 0; index < plan.phases_size(); ++index) {
    const Phase& phase = recipe.phases[index];
    const int64_t begin = std::clamp<int64_t>(first_step - phase.first_step, 0, phase.steps);
    const int64_t end = std::clamp<int64_t>(recipe.total_steps - phase.first_step, 0, phase.steps);
    if (end <= begin) continue;
    // The job's last step is validated whether or not an epoch calls for it.
    const int64_t last = phase.first_step + end == recipe.total_steps ? 1 : 0;
    const int64_t validations =
        validations_within(phase, validation, end - last) - validations_within(phase, validation, begin) + last;
    seconds += (end - begin) * plan.phases(index).estimated_step_seconds() +
               validations * plan.phases(index).estimated_validation_seconds();
  }
  return awaits_timing(recipe.spec) ? std::min(seconds, recipe.spec.max_seconds()) : seconds;
}

}  // namespace traind
