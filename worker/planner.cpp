#include "worker/planner.h"

#include <algorithm>

#include "base/utf8.h"
#include "engine/backends/gpu/transfers.h"
#include "worker/job_device.h"
#include "worker/weights.h"

namespace traind {
namespace {

// What a worker holds beside its tensors and data. docs/data.md says how these were measured.
constexpr int64_t kProcessBytes = 34 << 20;
constexpr int64_t kBytesPerCore = 512 << 10;
constexpr int64_t kBytesPerKernel = 10 << 10;
constexpr int64_t kBytesPerClass = 512;

// What a GPU's runtime, compiler and libraries add. These are allowances: a worker measures those on the device.
constexpr int64_t kGpuRuntimeHostBytes = int64_t{2} << 30;
constexpr int64_t kGpuLibraryBytes = 384 << 20;
constexpr int64_t kGpuBytesPerKernel = 64 << 10;

int64_t host_reserve_bytes(const Recipe& recipe, const StateTable& table, int64_t kernels, int cores) {
  int64_t largest_tensor = 0;  // Checkpoints pass through host memory a tensor at a time.
  for (const StateSpec& spec : table.specs()) {
    largest_tensor = std::max(largest_tensor, spec.shape.count() * size_of(DType::kF32));
  }
  return kProcessBytes + cores * kBytesPerCore + kernels * kBytesPerKernel +
         std::ssize(recipe.classes) * kBytesPerClass + largest_tensor;
}

void describe_work(const Phase& phase, const PhasePrograms& programs, v1::PhasePlan& plan) {
  plan.set_epochs(phase.epochs);
  plan.set_steps(phase.steps());
  plan.set_batch(phase.train.options.batch);
  plan.add_shape(phase.train.options.transform.height);
  plan.add_shape(phase.train.options.transform.width);
  plan.set_step_flops(programs.training.program.flops());
  plan.set_kernels(std::ssize(programs.training.program.launches));
  plan.set_train_samples(phase.train.samples.size());
  plan.set_validation_samples(phase.validation ? phase.validation->samples.size() : 0);
}

}  // namespace

PhasePrograms plan_programs(const Recipe& recipe, const Phase& phase, const Target& target, StateTable& table) {
  const PlanOptions options{.precision = phase.task.precision};
  PhasePrograms programs{
      make_plan(training_graph(phase.task, recipe.optimizer, phase.schedule, table), target, options)};
  if (phase.validation) programs.evaluation = make_plan(evaluation_graph(phase.task, table), target, options);
  return programs;
}

bool releases_arena(const Recipe& recipe, size_t index) {
  return index > 0 && recipe.spec.memory().empty_cache_on_set_data() &&
         recipe.phases[index].task.samples != recipe.phases[index - 1].task.samples;
}

v1::Plan plan_recipe(const Recipe& recipe, const Machine& machine, StateTable& table) {
  v1::Plan plan;
  int64_t arena = 0;
  // Libraries and the heap may keep some of what an earlier phase's kernels took.
  int64_t most_kernels = 0;
  int64_t all_kernels = 0;  // A GPU never unloads one.
  for (size_t index = 0; index < recipe.phases.size(); ++index) {
    const Phase& phase = recipe.phases[index];
    const PhasePrograms programs = plan_programs(recipe, phase, *machine.target, table);
    if (releases_arena(recipe, index)) arena = 0;
    int64_t live = 0;
    int64_t kernels = 0;
    int64_t data = recipe.dataset_bytes;
    const auto count = [&](const ProgramPlan& program, const Feed& feed) {
      arena = std::max(arena, program.arena_bytes);
      live = std::max(live, program.peak_live_bytes());
      kernels += std::ssize(program.program.launches);
      data += Loader::bytes(feed.samples, feed.options) + program.staging_bytes;
    };
    count(programs.training, phase.train);
    if (phase.validation) count(*programs.evaluation, *phase.validation);
    most_kernels = std::max(most_kernels, kernels);
    all_kernels += kernels;

    v1::PhasePlan& part = *plan.add_phases();
    part.set_state_bytes(table.bytes());
    part.set_arena_bytes(arena);
    part.set_live_bytes(live);
    part.set_data_bytes(data);
    const int64_t host_reserve = host_reserve_bytes(recipe, table, most_kernels, machine.cores);
    if (machine.gpu) {
      part.set_reserve_bytes(kGpuContextBytes + kGpuLibraryBytes + all_kernels * kGpuBytesPerKernel);
      part.set_host_bytes(data + host_reserve + kGpuRuntimeHostBytes + gpu::kTransferBytes);
    } else {
      part.set_reserve_bytes(host_reserve);
    }
    part.set_peak_bytes(part.state_bytes() + arena + part.reserve_bytes() + (machine.gpu ? 0 : data));
    describe_work(phase, programs, part);
    plan.set_peak_bytes(std::max(plan.peak_bytes(), part.peak_bytes()));
    plan.set_host_bytes(std::max(plan.host_bytes(), part.host_bytes()));
  }
  plan.set_min_bytes(plan.peak_bytes());
  plan.set_total_steps(recipe.total_steps);
  plan.set_parameters(table.parameter_count());
  return plan;
}

v1::Plan plan_job(const internal::PlanTask& task, int cores) {
  v1::Plan plan;
  const Machine machine =
      task.for_device().empty() ? machine_of(task.device(), cores) : imagined_machine(task.for_device(), cores, plan);
  const DataRoots roots({task.data_roots().begin(), task.data_roots().end()});
  Recipe recipe = resolve(task.spec(), task.base_folder(), roots, cores, machine.gpu);
  StateTable table;
  plan.MergeFrom(plan_recipe(recipe, machine, table));
  if (recipe.spec.model().has_weights()) {
    const InitialWeights weights(recipe, table, roots);
    if (weights.warning()) recipe.warnings.push_back(*weights.warning());
  }
  for (const std::string& warning : recipe.warnings) plan.add_warnings(valid_utf8(warning));
  *plan.mutable_spec() = recipe.spec;
  return plan;
}

}  // namespace traind
