#include "worker/plan/phase_planner.h"

#include "engine/training/index_faults.h"
#include "engine/training/own_outputs.h"
#include "worker/config/graphs.h"

namespace traind {
namespace {

// Sets are split, and volumes prepared, before any loader exists.
int64_t data_bytes(const Recipe& recipe, const Phase& phase) {
  int64_t most =
      phase.train.bytes() + (phase.validation ? validation_bytes(*phase.validation, phase.validation_step) : 0);
  if (recipe.model().signature) most += phase.micro_batch() * kSampleNumbers * size_of(DType::kF32);
  most = std::max(most, recipe.scan_bytes);
  for (const auto& volumes : recipe.volumes) most = std::max(most, volumes->preparation_bytes());
  return recipe.dataset_bytes + recipe.model().host_bytes + most;
}

}  // namespace

PhasePlanner::PhasePlanner(const Recipe& recipe, const Phase& phase, const Target& target, StateTable& table)
    : data_bytes_(data_bytes(recipe, phase)),
      classes_(std::ssize(recipe.output_names)),
      ranks_(phase.train_step.ranks) {
  const PlanOptions options{.precision = phase.train_step.precision};
  if (recipe.total_steps > 0) {
    for (Graph& graph : step_graphs(recipe, phase, table)) {
      graph_nodes_ += graph.node_count();
      programs_.emplace_back(std::move(graph), target, options);
    }
  } else {
    // It names the state that the job saves.
    const StepConfig& step = phase.train_step;
    graph_nodes_ =
        (step.task->has_own_loss() ? outputs_graph(step, {}, table) : prediction_graph(step, table)).node_count();
  }
  training_count_ = programs_.size();
  if (!phase.validation) return;
  Graph graph = validation_graph(*phase.validation, phase.validation_step, table);
  std::optional<Graph> shorter = short_validation_graph(*phase.validation, phase.validation_step, table);
  graph_nodes_ = std::max<int64_t>(graph_nodes_, graph.node_count() + (shorter ? shorter->node_count() : 0));
  programs_.emplace_back(std::move(graph), target, options);
  if (shorter) programs_.emplace_back(std::move(*shorter), target, options);
}

Demand PhasePlanner::demand(const Demand& before) {
  Demand result{.data_bytes = data_bytes_, .all_kernels = before.all_kernels, .classes = classes_, .ranks = ranks_};
  for (ProgramPlanner& program : programs_) result.add(program.fastest());
  // Libraries and the heap may keep some of what an earlier phase's kernels took.
  result.kernels = std::max(result.kernels, before.kernels);
  result.graph_nodes = std::max(graph_nodes_, before.graph_nodes);
  return result;
}

int64_t PhasePlanner::least_arena_bytes() {
  int64_t least = 0;
  for (ProgramPlanner& program : programs_) {
    if (program.fastest().arena_bytes > least) least = std::max(least, program.smallest().arena_bytes);
  }
  return least;
}

PhasePrograms PhasePlanner::within(int64_t arena_bytes) {
  PhasePrograms result;
  for (size_t index = 0; index < training_count_; ++index) {
    result.training.push_back(programs_[index].within(arena_bytes));
  }
  if (programs_.size() > training_count_) result.evaluation = programs_[training_count_].within(arena_bytes);
  if (programs_.size() > training_count_ + 1) result.short_evaluation = programs_.back().within(arena_bytes);
  return result;
}

}  // namespace traind
