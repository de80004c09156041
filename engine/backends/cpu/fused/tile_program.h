#pragma once

#include "engine/backends/cpu/fused/machine.h"
#include "engine/backends/cpu/fused/tiling.h"

namespace traind::cpu {

// Brings a tile that the machine cannot read where it lies into scratch memory.
struct Gather {
  ScalarOp leaf;  // kLoad copies, stretches or converts an input; or kConstant or kIndex.
  int operand;
  DType dtype;
  float constant;
  Place to;  // Only a strip, if the tile is one value.
};

struct Stage {
  std::vector<Gather> gathers;
  std::vector<Operation> operations;  // The operations run after the gathers.
};

// A store that the machine leaves in a scratch tile. Moments take two tiles in a row.
struct StagedStore {
  Store store;
  int32_t offset;
  DType dtype = DType::kF32;
};

struct StreamedOperand {
  int operand;
  bool prefetch;
};

// A fused kernel, compiled for the machine.
struct TileProgram {
  Stage per_task;  // What is the same for all tiles of a task, such as a channel's scale.
  Stage per_tile;
  std::vector<StreamedOperand> streams;
  std::vector<StagedStore> scatters;
  std::vector<StagedStore> reductions;
  bool bypasses_caches = false;
};

// The floats that a scratch tile takes, and a bound on how many of them a program needs.
int64_t slot_size(const Tiling& tiling);
int64_t most_slots(const Launch& launch);

TileProgram compile_tiles(const Launch& launch, const LoopNest& nest, const Tiling& tiling, int64_t strip_size);

}  // namespace traind::cpu
