#pragma once

#include "engine/passes/loop_nest.h"

namespace traind::cpu {

// How a fused kernel's two innermost loops are cut into tiles, each of which the machine sees as one run of floats.
// A task is a line of tiles along one of the two loops. Short rows share a tile, so that its strips are full.
struct Tiling {
  Tiling(const Launch& launch, const LoopNest& nest, int64_t strip_size);

  const Loop& along() const { return runs_down ? rows : columns; }
  const Loop& across() const { return runs_down ? columns : rows; }
  int64_t tile_along() const { return runs_down ? tile_rows : tile_columns; }
  int64_t tile_across() const { return runs_down ? tile_columns : tile_rows; }
  int64_t tile_size() const { return tile_rows * tile_columns; }

  // Whether reductions run from tile to tile. Otherwise each row of a tile gives a result.
  bool accumulates() const { return along().reduced; }

  // Whether the operand differs from tile to tile of a task.
  bool varies(int operand) const { return along().strides[operand] != 0; }

  // Whether a tile of the operand is contiguous in memory, and whether it is one broadcast value.
  bool is_contiguous(int operand) const;
  bool is_uniform(int operand) const;

  std::vector<Loop> planes;  // All other loops.
  Loop rows;
  Loop columns;
  bool runs_down;  // Whether a task moves from row to row, and not along the columns.
  int64_t tile_rows = 1;
  int64_t tile_columns;
};

}  // namespace traind::cpu
