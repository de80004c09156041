#pragma once

#include "engine/runtime/state.h"
#include "worker/device/machine.h"

namespace traind {

// The resident memory of a worker that does nothing.
inline constexpr int64_t kProcessBytes = 36 << 20;

// What a worker holds at one time, beside its state and itself.
struct Demand {
  int64_t arena_bytes = 0;
  int64_t live_bytes = 0;
  int64_t data_bytes = 0;
  // The most that have been loaded at a time, and all that ever were, as a GPU never unloads one.
  int64_t kernels = 0;
  int64_t all_kernels = 0;
  int64_t graph_nodes = 0;  // The most that are held at a time, before any pass.
  int64_t classes = 0;
  int ranks = 1;

  // Counts a program that takes turns in the arena with the others.
  void add(const ProgramPlan& program);
};

// The bytes of a PhasePlan, with the reserves for the runtime.
v1::PhasePlan footprint(const Demand& demand, const StateTable& table, const Machine& machine);

}  // namespace traind
