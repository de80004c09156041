#include "engine/memory/plan.h"

#include "engine/memory/placement.h"
#include "engine/passes/lower.h"
#include "engine/passes/simplify.h"
#include "engine/tensor/arithmetic.h"

namespace traind {
namespace {

void add_workspaces(Program& program, const Target& target) {
  for (Launch& launch : program.launches) {
    if (const int64_t bytes = target.workspace_bytes(launch); bytes > 0) {
      launch.workspace = program.add_buffer({BufferKind::kTemporary, bytes, launch.label});
    }
  }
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
  std::vector<Request> requests;
  for (const Lifetime& lifetime : find_lifetimes(program)) {
    const int64_t bytes = round_up(program.buffers[requests.size()].bytes + options.guard_bytes, kAlignment);
    requests.push_back({bytes, options.reuse_buffers || lifetime.empty() ? lifetime : whole_step});
  }
  return requests;
}

}  // namespace

ProgramPlan make_plan(const Graph& graph, const Target& target, const PlanOptions& options) {
  const Graph simple = prune(expand_composites(graph));
  Program program =
      lower(simple, fuse(simple, options.fuse ? kMaxFusedNodes : 1), choose_storage(simple, options.precision));
  if (options.reuse_buffers) overwrite_dying_inputs(program);
  add_workspaces(program, target);
  if (target.stages_inputs()) add_slots(program);

  const std::vector<Request> requests = arena_requests(program, options);
  Placement placement = place(requests);
  const int64_t staging = staging_bytes(program);
  return {std::move(program), std::move(placement.offsets), live_bytes_over_time(requests), placement.bytes, staging};
}

}  // namespace traind
