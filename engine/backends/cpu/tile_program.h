#pragma once

// How the CPU runs a fused kernel with no compiler at hand. The two innermost loops are cut into tiles that fit in L1,
// and each instruction is one vectorised call for a whole tile, so interpreting it costs little.

#include "engine/backends/cpu/vector_ops.h"
#include "engine/passes/fuse.h"
#include "engine/passes/loop_nest.h"

namespace traind::cpu {

constexpr int64_t kTileSize = 512;                 // In floats.
constexpr int kMaxRegisters = 4 * kMaxFusedNodes;  // A node and up to three loads for it.

// A task is a run of tiles along one of the two innermost loops: the reduced one, if the kernel reduces.
struct Tiling {
  explicit Tiling(const LoopNest& nest);

  const Loop& along() const { return runs_down ? rows : columns; }
  const Loop& across() const { return runs_down ? columns : rows; }
  int64_t tile_along() const { return runs_down ? tile_rows : tile_columns; }
  int64_t tile_across() const { return runs_down ? tile_columns : tile_rows; }

  // Whether a tile of the operand is one run in memory.
  bool is_contiguous(int operand) const;

  std::vector<Loop> planes;  // All other loops.
  Loop rows;
  Loop columns;
  bool runs_down;  // From row to row.
  int64_t tile_rows;
  int64_t tile_columns;
};

struct TileStep {
  enum Kind {
    kAlias,   // The register is the operand's own memory.
    kGather,  // Copies, stretches or converts the operand.
    kFill,
    kIndex,
    kMap,
  };

  Kind kind;
  int result;        // A register.
  int slot = -1;     // The scratch tile that it is written to. Negative for kAlias, and for a kMap that stores.
  int operand = -1;  // What kAlias, kGather and kIndex read, or what a kMap stores to.
  DType dtype = DType::kF32;
  float constant = 0;
  MapFunction function = nullptr;
  std::array<int, 3> arguments{};
};

struct TileProgram {
  TileProgram(const Launch& launch, const LoopNest& nest, const Tiling& tiling);

  std::vector<TileStep> per_task;  // What is the same for all tiles of a task, such as a channel's scale.
  std::vector<TileStep> per_tile;
  std::vector<Store> scatters;    // The plain stores that no step makes; they follow the steps.
  std::vector<Store> reductions;  // These too.
  int slot_count = 0;
};

}  // namespace traind::cpu
