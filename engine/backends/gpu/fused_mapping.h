#pragma once

// How a fused launch's positions are shared among threads.
//
// Each thread stays in one column and walks some of the rows, so what depends only on the column, such as a channel's
// scale, is computed once. A reduction's rows are its reduced loops. One of the loops is taken `width` elements at a
// time.

#include "engine/backends/gpu/device.h"
#include "engine/passes/loop_nest.h"

namespace traind::gpu {

constexpr int kFusedThreads = 256;

// The loops that one index counts through, outermost first.
struct Axis {
  std::vector<Loop> loops;

  int64_t extent() const;
  bool moves(int operand) const;
};

// How an operand's share of one vector of positions lies in memory.
struct Access {
  int count;     // The vector width, or 1 if all positions read the same element.
  int pack;      // The elements of one access.
  int64_t step;  // Between accesses, in elements.
};

struct FusedMapping {
  enum Kind {
    kElementwise,
    kColumnReduction,  // Neighbouring elements belong to different results, as in batch norm.
    kRowReduction,     // Neighbouring elements belong to the same result, as in softmax.
  };

  FusedMapping(const Launch& launch, const DeviceInfo& device);

  int64_t blocks() const;

  LoopNest nest;
  Kind kind = kElementwise;
  bool needs_64_bits = false;

  Axis columns;  // `columns` and `rows` count whole vectors.
  Axis rows;
  int width = 1;
  std::vector<Access> accesses;  // By operand.

  int64_t row_step = 1;  // The threads that share a column.
  int batch = 1;         // The rows that a thread loads before it computes any, to keep the memory busy.

  // The remaining fields are for reductions. `parts` blocks share each result; if several do, a second kernel merges.
  int block_columns = 1;
  int block_rows = 1;
  int64_t parts = 1;
  int64_t resident_blocks = 1;  // The blocks on each multiprocessor that the choice of `parts` assumes.
};

}  // namespace traind::gpu
