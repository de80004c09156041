#include "worker/train/profile.h"

#include <chrono>

#include "worker/device/query_device.h"
#include "worker/plan/planner.h"
#include "worker/train/stepper.h"

namespace traind {
namespace {

// The first round warms the caches. More follow the second only while they are cheap.
constexpr int kLeastRounds = 2;
constexpr int kMostRounds = 6;
constexpr std::chrono::seconds kEnoughTime{2};

// The same training steps, with nothing to read or to validate.
v1::JobSpec training_alone(v1::JobSpec spec) {
  spec.mutable_model()->clear_weights();
  spec.clear_resume_from();
  spec.clear_max_steps();
  spec.clear_validation();
  // With more samples to train on, `steps` make fewer epochs, which the warm-up may then exceed.
  if (spec.has_steps() && spec.schedule().warmup_epochs() > 0) spec.mutable_schedule()->clear_warmup_epochs();
  const auto keep_all_for_training = [](v1::DataSpec& data) {
    data.clear_validation();
    data.clear_validation_list();
    data.clear_folds();
    data.clear_fold();
    data.set_validation_fraction(0);
  };
  keep_all_for_training(*spec.mutable_data());
  for (v1::PhaseSpec& phase : *spec.mutable_phases()) keep_all_for_training(*phase.mutable_data());
  return spec;
}

// By program and launch: the least time that it took.
std::vector<std::vector<double>> time_launches(const Phase& phase, size_t programs, Stepper& stepper,
                                               std::pmr::memory_resource* pinned, Reporter& reporter) {
  Loader loader(phase.train.samples, phase.train.options_of(0, pinned));
  const Batch& batch = loader.next();
  std::vector<std::vector<double>> least(programs);
  const auto deadline = std::chrono::steady_clock::now() + kEnoughTime;
  for (int round = 0; round < kLeastRounds || (round < kMostRounds && std::chrono::steady_clock::now() < deadline);
       ++round) {
    for (size_t index = 0; index < programs; ++index) {
      const std::vector<double> seconds = stepper.with_inputs(index, 0, batch, phase.first_step).run_timed();
      if (round == 0) least[index] = seconds;
      for (size_t launch = 0; launch < seconds.size(); ++launch) {
        least[index][launch] = std::min(least[index][launch], seconds[launch]);
      }
      reporter.count_batch();
    }
  }
  return least;
}

}  // namespace

v1::Profile profile(const internal::ProfileTask& task, int cores, Reporter& reporter) {
  const internal::Query& query = task.query();
  const Machine machine = machine_of(query.device(), cores, query.folders());
  Locations locations = locations_of(query);
  locations.stand_in_data = true;
  const Recipe recipe = resolve(training_alone(spec_on_device(query)), locations, cores, machine.gpu);
  if (task.phase() < 1 || task.phase() > std::ssize(recipe.phases)) {
    refuse("there is no phase {}: the job has {}", task.phase(), recipe.phases.size());
  }
  const Phase& phase = recipe.phases[task.phase() - 1];
  StateTable table;
  const v1::Plan whole = plan_recipe(recipe, machine, table, PlanDepth::kFit);
  const v1::PhasePlan& plan = whole.phases(task.phase() - 1);
  const std::vector<ProgramPlan> programs = plan_programs(recipe, whole, task.phase() - 1, machine, table).training;

  QueryDevice device(query, reporter);
  std::optional<Stepper> stepper;
  std::pmr::memory_resource* pinned = nullptr;
  device.enter(plan, table, [&](State& state, Arena& arena) {
    state.initialize(recipe.spec.seed());
    stepper.emplace(phase, programs, state, arena);
    pinned = arena.allocator().backend().pinned_memory();
  });
  const std::vector<std::vector<double>> seconds = time_launches(phase, programs.size(), *stepper, pinned, reporter);

  v1::Profile result;
  result.set_device(query.device().name());
  result.set_phase(task.phase());
  result.set_batch(plan.batch());
  *result.mutable_shape() = plan.shape();
  for (size_t index = 0; index < programs.size(); ++index) {
    const int64_t runs = runs_per_step(phase, index);
    const std::vector<Launch>& launches = programs[index].program.launches;
    for (size_t position = 0; position < launches.size(); ++position) {
      v1::KernelProfile& kernel = *result.add_kernels();
      kernel.set_layer(launches[position].label);
      kernel.set_op(std::string(launches[position].op->name));
      kernel.set_seconds(runs * seconds[index][position]);
      kernel.set_flops(runs * launches[position].flops());
      kernel.set_bytes(runs * launches[position].bytes());
      result.set_step_seconds(result.step_seconds() + kernel.seconds());
    }
  }
  if (const int64_t slices = runs_per_step(phase, 0); slices > 1) {
    result.add_warnings(
        fmt::format("a step has {0} slices of {1}; one was timed, and its kernels are counted {0} times", slices,
                    phase.micro_batch()));
  }
  if (phase.train_step.ranks > 1) {
    result.add_warnings(fmt::format("one of the {} ranks was timed alone, so the sums over the ranks took no time",
                                    phase.train_step.ranks));
  }
  return result;
}

}  // namespace traind
