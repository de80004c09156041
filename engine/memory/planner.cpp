#include "engine/memory/planner.h"

#include <ranges>

#include "engine/memory/checker.h"
#include "engine/memory/order.h"
#include "engine/memory/placement.h"
#include "engine/passes/compound.h"
#include "engine/passes/lower.h"
#include "engine/passes/rederive.h"
#include "engine/passes/simplify.h"
#include "engine/tensor/arithmetic.h"

namespace traind {
namespace {

void grant_workspace(Program& program, Launch& launch, const Target& target) {
  if (launch.op->kind == OpKind::kCollective) return;
  const int64_t bytes = target.workspace_bytes(launch);
  if (launch.workspace) {
    program.buffers[*launch.workspace].bytes = bytes;
  } else if (bytes > 0) {
    launch.workspace = program.add_buffer({BufferKind::kTemporary, bytes, launch.label});
  }
}

// A kernel that writes over its input may need more workspace.
void work_in_place(Program& program, const Target& target) {
  for (const int changed : overwrite_dying_inputs(program)) grant_workspace(program, program.launches[changed], target);
}

void add_slots(Program& program) {
  for (size_t index = 0, count = program.buffers.size(); index < count; ++index) {
    const auto& [kind, bytes, name] = program.buffers[index];
    if (kind == BufferKind::kInput) program.add_buffer({BufferKind::kSlot, bytes, name});
  }
}

int64_t staging_bytes(const Program& program) {
  int64_t total = 0;
  for (const Buffer& buffer : program.buffers) {
    if (buffer.kind == BufferKind::kSlot) total += buffer.bytes;
    if (buffer.kind == BufferKind::kOutput) total += buffer.bytes * kRunsKept;
  }
  return total;
}

std::vector<Request> arena_requests(const Program& program, const PlanOptions& options) {
  const Lifetime whole_step{0, static_cast<int>(program.launches.size())};
  std::vector<Request> requests = requests_of(program);
  for (auto& [bytes, lifetime] : requests) {
    bytes = round_up(bytes + options.guard_bytes, kAlignment);
    if (!options.reuse_buffers && !lifetime.empty()) lifetime = whole_step;
  }
  return requests;
}

bool has_batches(const Program& program) { return std::ranges::count(program.launches, &kFusedBatch, &Launch::op) > 0; }

ProgramPlan checked(ProgramPlan plan) {
  check_plan(plan);
  return plan;
}

// A pass at a time, so that no more than two graphs are ever held.
Program lower_all(Graph graph, const PlanOptions& options) {
  graph = expand_composites(graph);
  graph = prune(graph);
  graph = merge_duplicates(graph);
  if (options.fuse) {
    graph = rederive(graph);
    graph = prune(graph);
  }
  return lower(graph, fuse(graph, options.fuse ? kMaxFusedNodes : 1), choose_storage(graph, options.precision));
}

Program compile(Graph graph, const Target& target, const PlanOptions& options) {
  Program program = lower_all(std::move(graph), options);
  if (options.fuse) target.combine(program);
  for (Launch& launch : program.launches) grant_workspace(program, launch, target);
  if (target.stages_inputs()) add_slots(program);
  order_for_low_peak(program);
  return program;
}

}  // namespace

ProgramPlanner::ProgramPlanner(Graph graph, const Target& target, const PlanOptions& options)
    : target_(target),
      options_(options),
      program_(compile(std::move(graph), target, options)),
      timeline_(program_, target) {}

const ProgramPlan& ProgramPlanner::fastest() {
  if (!fastest_) fastest_ = checked(finish(keep_everything(timeline_)));
  return *fastest_;
}

// Fragmentation decides between choices that are close, and batches can add to it.
const ProgramPlan& ProgramPlanner::smallest() {
  constexpr double kTight = 1.002;
  if (smallest_) return *smallest_;
  ProgramPlan best = fastest();
  for (const recompute::Choice& choice : descent() | std::views::drop(1) | std::views::reverse) {
    for (const bool batches : {true, false}) {
      if (choice.peak_bytes >= best.arena_bytes) break;
      ProgramPlan plan = finish(choice, batches);
      const bool is_settled = plan.arena_bytes <= plan.peak_live_bytes() * kTight || !has_batches(plan.program);
      if (plan.arena_bytes < best.arena_bytes) best = std::move(plan);
      if (is_settled) break;
    }
  }
  return smallest_.emplace(checked(std::move(best)));
}

ProgramPlan ProgramPlanner::within(int64_t bytes) {
  if (fastest().arena_bytes <= bytes) return fastest();
  if (bytes < timeline_.floor_bytes()) return smallest();
  if (std::optional<ProgramPlan> plan = try_within(keep_everything(timeline_), bytes)) return std::move(*plan);
  // One search straight to a tight budget can miss a plan that gradual steps find.
  const auto nearest = std::ranges::find_if(descent(), [&](const auto& choice) { return choice.peak_bytes <= bytes; });
  if (nearest != descent().end()) {
    if (std::optional<ProgramPlan> plan = try_within(*nearest, bytes)) return std::move(*plan);
  }
  return smallest();
}

const std::vector<recompute::Choice>& ProgramPlanner::descent() {
  if (descent_.empty()) descent_ = descend(timeline_);
  return descent_;
}

// The search counts live bytes. Fragmentation shows only after placement, and is taken off the next attempt's cap.
std::optional<ProgramPlan> ProgramPlanner::try_within(recompute::Choice start, int64_t bytes) {
  constexpr int kAttempts = 4;
  int64_t margin = bytes / 200;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    start = shrink(timeline_, std::move(start), bytes - margin);
    if (start.peak_bytes > bytes) break;
    ProgramPlan plan = finish(start);
    if (plan.arena_bytes <= bytes) return checked(std::move(plan));
    margin = std::max(2 * margin, plan.arena_bytes - start.peak_bytes);
  }
  return std::nullopt;
}

ProgramPlan ProgramPlanner::finish(const recompute::Choice& choice, bool batches) {
  ProgramPlan plan{.program = timeline_.realize(choice.policies), .recompute_fraction = choice.extra_cost};
  if (options_.reuse_buffers) work_in_place(plan.program, target_);
  if (options_.fuse && batches) target_.batch(plan.program);
  const std::vector<Request> requests = arena_requests(plan.program, options_);
  Placement placement = place(requests);
  plan.offsets = std::move(placement.offsets);
  plan.live_bytes = live_bytes_over_time(requests);
  plan.arena_bytes = placement.bytes;
  plan.staging_bytes = staging_bytes(plan.program);
  return plan;
}

ProgramPlan make_plan(const Graph& graph, const Target& target, const PlanOptions& options) {
  ProgramPlanner planner(graph, target, options);
  return options.arena_budget ? planner.within(*options.arena_budget) : planner.fastest();
}

}  // namespace traind
