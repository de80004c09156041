#include "worker/plan/planner.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "base/utf8.h"
#include "proto/warnings.h"
#include "worker/checkpoint/starting_point.h"
#include "worker/config/data_defaults.h"
#include "worker/config/defaults.h"
#include "worker/config/graphs.h"
#include "worker/config/named_inputs.h"
#include "worker/plan/advice.h"
#include "worker/plan/estimate.h"
#include "worker/plan/plot.h"
#include "worker/plan/resources.h"

namespace traind {
namespace {

int64_t bytes_beside_arena(const v1::PhasePlan& plan) { return plan.peak_bytes() - plan.arena_bytes(); }

// The arena stays until it is handed back, so it must fit beside all that the phases until then hold.
int64_t room_for_arena(const Recipe& recipe, const v1::Plan& plan, size_t index) {
  int64_t beside = bytes_beside_arena(plan.phases(index));
  for (size_t later = index + 1; later < recipe.phases.size() && !releases_arena(recipe, later); ++later) {
    beside = std::max(beside, bytes_beside_arena(plan.phases(later)));
  }
  return plan.budget_bytes() - beside;
}

// A job that has to shrink for its device, and named no budget, leaves a margin for the daemon and the system.
PhasePrograms fit_programs(PhasePlanner& planner, const Recipe& recipe, const v1::Plan& plan, size_t index) {
  if (recipe.spec.memory().budget() == "min" && plan.phases(index).min_bytes() == plan.min_bytes()) {
    return planner.within(0);
  }
  const int64_t room = room_for_arena(recipe, plan, index);
  const bool is_squeezed = !recipe.spec.memory().has_budget() && planner.demand({}).arena_bytes > room;
  return planner.within(is_squeezed ? room - plan.budget_bytes() / 16 : room);
}

// Empty if the samples have no image.
Shape extents_of(const Phase& phase) {
  return phase.train_step.batch.has_image() ? phase.train.options.transform.extents() : Shape();
}

void describe_work(const Phase& phase, const PhasePrograms& programs, v1::PhasePlan& plan) {
  plan.set_epochs(phase.epochs);
  plan.set_steps(phase.steps);
  plan.set_batch(phase.batch());
  plan.set_micro_batch(phase.micro_batch());
  for (const int64_t extent : extents_of(phase)) plan.add_shape(extent);
  for (size_t index = 0; index < programs.training.size(); ++index) {
    const Program& program = programs.training[index].program;
    plan.set_step_flops(plan.step_flops() + runs_per_step(phase, index) * program.flops());
  }
  if (!programs.training.empty()) plan.set_recompute_fraction(programs.training.front().recompute_fraction);
  plan.set_train_samples(phase.train.samples.size());
  plan.set_validation_samples(phase.validation ? phase.validation->samples.size() : 0);
}

// Sizes every phase first, since the budget for "min" and the room for each arena depend on them all. Then fits each.
class JobPlanner {
 public:
  JobPlanner(const Recipe& recipe, const Machine& machine, StateTable& table, PlanDepth depth)
      : recipe_(recipe), machine_(machine), table_(table), depth_(depth) {}

  v1::Plan run(std::optional<PhasePrograms>* first_programs) && {
    declare_accumulators();
    const bool wants_min = recipe_.spec.memory().budget() == "min";
    for (size_t index = 0; index < recipe_.phases.size(); ++index) {
      size_phase(index, wants_min || depth_ != PlanDepth::kFit);
    }
    const int64_t asked = wants_min                            ? plan_.min_bytes()
                          : recipe_.spec.memory().has_budget() ? parse_bytes(recipe_.spec.memory().budget())
                                                               : machine_.capacity_bytes;
    plan_.set_budget_bytes(std::min(asked, machine_.capacity_bytes));
    if (plan_.min_bytes() > plan_.budget_bytes()) explain_refusal();
    for (size_t index = 0; index < recipe_.phases.size(); ++index) {
      PhasePrograms programs = fit_phase(index);
      if (index == 0 && first_programs != nullptr) *first_programs = std::move(programs);
    }
    plan_.set_total_steps(recipe_.total_steps);
    if (awaits_timing(recipe_.spec)) leave_length_open();
    plan_.set_parameters(table_.parameter_count());
    return std::move(plan_);
  }

 private:
  void leave_length_open() {
    plan_.clear_total_steps();
    plan_.mutable_phases(0)->clear_steps();
    plan_.mutable_phases(0)->clear_epochs();
  }

  // State lasts for the whole job, and only some phases may accumulate gradients.
  void declare_accumulators() {
    const auto sliced =
        std::ranges::find_if(recipe_.phases, [](const Phase& phase) { return phase.micro_batch() < phase.share(); });
    if (sliced != recipe_.phases.end() && recipe_.total_steps > 0) step_graphs(recipe_, *sliced, table_);
  }

  // Only the latest is kept: a job may have hundreds of phases.
  PhasePlanner& planner_of(size_t index) {
    if (!planner_ || planned_index_ != index)
      planner_.emplace(recipe_, recipe_.phases[index], *machine_.target, table_);
    planned_index_ = index;
    return *planner_;
  }

  // What a phase takes over. Its arena is the smallest that the phases before can have.
  Demand inherited_by(size_t index) const {
    Demand before = index > 0 ? least_demands_[index - 1] : Demand{};
    if (releases_arena(recipe_, index)) before.arena_bytes = 0;
    return before;
  }

  void size_phase(size_t index, bool finds_minimum) {
    const Demand before = inherited_by(index);
    Demand demand = planner_of(index).demand(before);
    v1::PhasePlan& part = *plan_.add_phases() = footprint(demand, table_, machine_);
    if (finds_minimum) {
      demand.arena_bytes = std::max(planner_of(index).least_arena_bytes(), before.arena_bytes);
      part.set_min_bytes(bytes_beside_arena(part) + demand.arena_bytes);
      plan_.set_min_bytes(std::max(plan_.min_bytes(), part.min_bytes()));
    }
    least_demands_.push_back(demand);
  }

  PhasePrograms fit_phase(size_t index) {
    PhasePrograms programs = fit_programs(planner_of(index), recipe_, plan_, index);
    Demand demand;
    if (index > 0 && !releases_arena(recipe_, index)) demand.arena_bytes = plan_.phases(index - 1).arena_bytes();
    for (const ProgramPlan& program : programs.training) demand.add(program);
    if (programs.evaluation) demand.add(*programs.evaluation);
    if (programs.short_evaluation) demand.add(*programs.short_evaluation);

    v1::PhasePlan& part = *plan_.mutable_phases(index);
    part.set_peak_bytes(bytes_beside_arena(part) + demand.arena_bytes);
    part.set_arena_bytes(demand.arena_bytes);
    part.set_live_bytes(demand.live_bytes);
    describe_work(recipe_.phases[index], programs, part);
    if (depth_ != PlanDepth::kFit) estimate_phase(recipe_.phases[index], programs, machine_, part);
    plan_.set_peak_bytes(std::max(plan_.peak_bytes(), part.peak_bytes()));
    plan_.set_host_bytes(std::max(plan_.host_bytes(), part.host_bytes()));
    if (depth_ != PlanDepth::kDetails || programs.training.empty()) return programs;

    list_largest_tensors(programs.training.front(), part);
    list_tradeoffs(*planner_of(index).main_program(), part);
    part.set_max_batch(batch_finder(index).largest_batch(plan_.budget_bytes()));
    return programs;
  }

  BatchFinder batch_finder(size_t index) const {
    return {recipe_, recipe_.phases[index], machine_, table_, inherited_by(index), plan_.phases(index)};
  }

  // Whoever asks for the details gets them all the same, with the refusal as a warning.
  void explain_refusal() {
    const int64_t budget = plan_.budget_bytes();
    const size_t index =
        std::ranges::find_if(plan_.phases(), [&](const v1::PhasePlan& part) { return part.min_bytes() > budget; }) -
        plan_.phases().begin();
    const Phase& phase = recipe_.phases[index];
    const Shape extents = extents_of(phase);
    const bool is_cube = std::ranges::count(extents, extents[0]) == extents.rank();
    const std::string size = is_cube ? std::to_string(extents[0]) : fmt::format("{}", fmt::join(extents, "x"));
    const int64_t need = plan_.phases(index).min_bytes();
    const bool look_alike = format_bytes(need) == format_bytes(budget);
    const auto show = [&](int64_t bytes) { return look_alike ? fmt::format("{} bytes", bytes) : format_bytes(bytes); };
    const std::string message =
        fmt::format("phase {} ({}batch {}) needs {} at the least, and {} {}; {}", index + 1,
                    extents.rank() > 0 ? "size " + size + ", " : "", phase.batch(), show(need),
                    budget < machine_.capacity_bytes ? "the budget is" : "the device's memory is", show(budget),
                    suggest_batches(batch_finder(index), budget));
    if (depth_ != PlanDepth::kDetails) fail(ErrorCode::kFailedPrecondition, "{}", message);
    plan_.add_warnings(fmt::format("{}{}", kRefusalWarning, message));
  }

  const Recipe& recipe_;
  const Machine& machine_;
  StateTable& table_;
  const PlanDepth depth_;
  v1::Plan plan_;
  std::vector<Demand> least_demands_;  // By phase.
  std::optional<PhasePlanner> planner_;
  size_t planned_index_ = 0;
};

}  // namespace

PhasePrograms plan_programs(const Recipe& recipe, const v1::Plan& plan, size_t index, const Machine& machine,
                            StateTable& table) {
  PhasePlanner planner(recipe, recipe.phases[index], *machine.target, table);
  return fit_programs(planner, recipe, plan, index);
}

bool releases_arena(const Recipe& recipe, size_t index) {
  if (index == 0 || !recipe.spec.memory().empty_cache_on_set_data()) return false;
  const Phase& phase = recipe.phases[index];
  const Phase& before = recipe.phases[index - 1];
  const Schema& own = phase.train_step.batch;
  const Schema& earlier = before.train_step.batch;
  return (own.has_image() ? own.image() != earlier.image() : own != earlier) || phase.batch() != before.batch();
}

v1::Plan plan_recipe(const Recipe& recipe, const Machine& machine, StateTable& table, PlanDepth depth,
                     std::optional<PhasePrograms>* first_programs) {
  v1::Plan plan = JobPlanner(recipe, machine, table, depth).run(first_programs);
  // Only the search for the minimum can tell why it does not fit.
  if (depth == PlanDepth::kFit && plan.peak_bytes() > plan.budget_bytes()) {
    return plan_recipe(recipe, machine, table, PlanDepth::kMinimum, first_programs);
  }
  // A detector takes photos, even if its own data is generated.
  const FormatDef photos{.preparation = Preparation::kLetterbox};
  const FormatDef& format = recipe.task().has_boxes() ? photos : format_of(recipe.spec);
  for (const std::string_view ending : format.input_extensions()) plan.add_input_extensions(std::string(ending));
  for (const Field& input : wanted_inputs(recipe.model(), format)) plan.add_input_names(valid_utf8(input.name));
  plan.set_predicts_masks(recipe.task().has_masks());
  plan.set_predicts_boxes(recipe.task().has_boxes());
  return plan;
}

v1::Plan plan_job(const internal::PlanTask& task, int cores) {
  v1::Plan plan;
  const Machine machine = task.for_device().empty() ? machine_of(task.device(), cores, task.folders())
                                                    : imagined_machine(task.for_device(), cores, plan);
  if (task.for_device().empty()) *plan.mutable_warnings() = task.device().warnings();
  Locations locations = locations_of(task);
  locations.base = task.base_folder();
  locations.is_submission = true;
  Recipe recipe = resolve(task.spec(), locations, cores, machine.gpu, resources_of(task.spec(), machine));
  StateTable table;
  plan.MergeFrom(plan_recipe(recipe, machine, table, task.details() ? PlanDepth::kDetails : PlanDepth::kMinimum));
  if (task.picture()) plan.set_picture(draw_plan(recipe, plan, task.picture_phase(), machine, table));
  const StartingPoint start(recipe, locations, table);
  plan.set_estimated_seconds(estimate_job_seconds(recipe, plan, start.cursor().step()));
  std::ranges::copy(start.warnings(), std::back_inserter(recipe.warnings));
  for (const std::string& warning : recipe.warnings) plan.add_warnings(valid_utf8(warning));
  plan.mutable_choices()->Assign(recipe.choices.begin(), recipe.choices.end());
  *plan.mutable_spec() = recipe.spec;
  return plan;
}

}  // namespace traind
