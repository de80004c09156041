#include "worker/planner.h"

#include <algorithm>

#include "base/utf8.h"
#include "worker/footprint.h"
#include "worker/start.h"
#include "worker/stepper.h"
#include "worker/validation.h"

namespace traind {
namespace {

// Volumes are prepared before any loader exists.
int64_t data_bytes(const Recipe& recipe, const Phase& phase) {
  int64_t most = phase.train.bytes() + (phase.validation ? phase.validation->bytes() : 0);
  for (const auto& volumes : recipe.volumes) most = std::max(most, volumes->preparation_bytes());
  return recipe.dataset_bytes + most;
}

void describe_work(const Phase& phase, const PhasePrograms& programs, v1::PhasePlan& plan) {
  plan.set_epochs(phase.epochs);
  plan.set_steps(phase.steps());
  plan.set_batch(phase.batch());
  plan.set_micro_batch(phase.micro_batch());
  for (const int64_t extent : phase.train.options.transform.extents()) plan.add_shape(extent);
  for (size_t index = 0; index < programs.training.size(); ++index) {
    const Program& program = programs.training[index].program;
    plan.set_step_flops(plan.step_flops() + runs_per_step(phase, index) * program.flops());
    plan.set_kernels(plan.kernels() + runs_per_step(phase, index) * std::ssize(program.launches));
  }
  plan.set_train_samples(phase.train.samples.size());
  plan.set_validation_samples(phase.validation ? phase.validation->samples.size() : 0);
}

}  // namespace

PhasePrograms plan_programs(const Recipe& recipe, const v1::Plan& /*plan*/, size_t index, const Machine& machine,
                            StateTable& table) {
  const Phase& phase = recipe.phases[index];
  const Target& target = *machine.target;
  const PlanOptions options{.precision = phase.task.precision};
  PhasePrograms programs;
  if (recipe.total_steps > 0) {
    for (const Graph& graph : step_graphs(recipe, phase, table))
      programs.training.push_back(make_plan(graph, target, options));
  } else {
    prediction_graph(phase.task, table);  // It names the state that the job saves.
  }
  if (phase.validation) {
    programs.evaluation = make_plan(validation_graph(*phase.validation, phase.validation_task, table), target, options);
  }
  return programs;
}

bool releases_arena(const Recipe& recipe, size_t index) {
  if (index == 0 || !recipe.spec.memory().empty_cache_on_set_data()) return false;
  const Phase& phase = recipe.phases[index];
  const Phase& before = recipe.phases[index - 1];
  return phase.task.samples != before.task.samples || phase.batch() != before.batch();
}

v1::Plan plan_recipe(const Recipe& recipe, const Machine& machine, StateTable& table, PlanDepth /*depth*/) {
  // State lasts for the whole job, and only some phases may accumulate gradients.
  const auto is_sliced = [](const Phase& phase) { return phase.micro_batch() < phase.batch(); };
  if (const auto sliced = std::ranges::find_if(recipe.phases, is_sliced);
      sliced != recipe.phases.end() && recipe.total_steps > 0) {
    step_graphs(recipe, *sliced, table);
  }
  v1::Plan plan;
  Demand before;
  for (size_t index = 0; index < recipe.phases.size(); ++index) {
    const Phase& phase = recipe.phases[index];
    const PhasePrograms programs = plan_programs(recipe, plan, index, machine, table);
    Demand demand{.arena_bytes = releases_arena(recipe, index) ? 0 : before.arena_bytes,
                  .data_bytes = data_bytes(recipe, phase),
                  .all_kernels = before.all_kernels,
                  .classes = std::ssize(recipe.output_names)};
    for (const ProgramPlan& program : programs.training) demand.add(program);
    if (programs.evaluation) demand.add(*programs.evaluation);
    // Libraries and the heap may keep some of what an earlier phase's kernels took.
    demand.kernels = std::max(demand.kernels, before.kernels);
    before = demand;

    v1::PhasePlan& part = *plan.add_phases() = footprint(demand, table, machine);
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
  Sources sources = sources_of(task);
  sources.base = task.base_folder();
  Recipe recipe = resolve(task.spec(), sources, cores, machine.gpu);
  StateTable table;
  plan.MergeFrom(plan_recipe(recipe, machine, table, task.details() ? PlanDepth::kDetails : PlanDepth::kMinimum));
  std::ranges::copy(Start(recipe, sources, table).warnings(), std::back_inserter(recipe.warnings));
  for (const std::string& warning : recipe.warnings) plan.add_warnings(valid_utf8(warning));
  *plan.mutable_spec() = recipe.spec;
  return plan;
}

}  // namespace traind
