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

  // The arithmetic that takes as long as moving one byte. It weighs a kernel's work against its traffic.
  virtual double flops_per_byte() const { return 8; }
};

// The runs of one program whose outputs are kept at a time.
constexpr int kRunsKept = 2;

struct PlanOptions {
  DType precision = DType::kF32;  // Or kBF16 or kF16, for mixed precision.
  // The most that the arena should take. If no plan is that small, the result is the smallest. It changes no result.
  std::optional<int64_t> arena_budget;

  // Only tests change these, to compare results and to find stray writes.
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
  int64_t staging_bytes = 0;      // The host memory that its executor holds for inputs and outputs. For a GPU, pinned.
  double recompute_fraction = 0;  // The estimated time of the repeated launches, over that of the others.

  int64_t peak_live_bytes() const { return std::ranges::max(live_bytes); }
};

// Runs every pass after differentiation. A pure function: the same graph and target give the same plan.
ProgramPlan make_plan(const Graph& graph, const Target& target, const PlanOptions& options = {});

}  // namespace traind
