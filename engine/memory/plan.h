#pragma once

#include "engine/graph/graph.h"
#include "engine/passes/program.h"

namespace traind {

// What planning needs to know of a device. It touches no device, and takes none of its memory.
class Target {
 public:
  virtual ~Target() = default;

  // Scratch memory that the launch's kernel needs while it runs.
  virtual int64_t workspace_bytes(const Launch& launch) const = 0;

  // Whether inputs travel through staging memory and slots, so that writing them can overlap the run before.
  virtual bool stages_inputs() const { return false; }

  // The FLOPs that take as long as moving one byte. This weighs a kernel's arithmetic against its traffic.
  virtual double flops_per_byte() const { return 8; }

  // These methods let a device merge launches into compound ones. combine() comes before the planner chooses what to
  // recompute, so it may change how values are rounded. batch() comes after, and may change no bit and raise no peak.
  virtual void combine(Program& /*program*/) const {}
  virtual void batch(Program& /*program*/) const {}
};

// How many of a program's latest runs have their outputs kept.
constexpr int kRunsKept = 2;

struct PlanOptions {
  DType precision = DType::kF32;  // Or kBF16 or kF16, for mixed precision.
  // The limit on the arena's bytes. If no plan fits, the smallest is used. The budget changes no computed value.
  std::optional<int64_t> arena_budget;

  // Only tests change the remaining options, to compare results and to find out-of-bounds writes.
  bool fuse = true;
  bool reuse_buffers = true;
  int64_t guard_bytes = 0;  // Left unused after each buffer.
};

// A program in which every buffer has its address.
struct ProgramPlan {
  Program program;
  std::vector<int64_t> offsets;     // By buffer: where it starts in the arena.
  std::vector<int64_t> live_bytes;  // By launch: how much of the arena is in use.
  int64_t arena_bytes = 0;
  int64_t staging_bytes = 0;  // The host memory that an executor holds for inputs and outputs. It is pinned for a GPU.
  double recompute_fraction = 0;  // The estimated time of the recomputed launches, over that of the others.

  int64_t peak_live_bytes() const { return std::ranges::max(live_bytes); }
};

// Runs every pass after differentiation. A pure function: the same graph and target give the same plan.
ProgramPlan make_plan(const Graph& graph, const Target& target, const PlanOptions& options = {});

}  // namespace traind
