#pragma once

// How a fused pass's positions are shared among threads.
//
// Each thread stays in one column and walks some of the rows, so what depends only on the column, such as a channel's
// scale, is computed once. A reduction's rows are its reduced loops. One of the loops is taken `width` elements at a
// time.

#include "engine/backends/gpu/device.h"
#include "engine/passes/loop_nest.h"

namespace traind::gpu {

constexpr int kFusedThreads = 256;
constexpr int64_t kPassRegisters = 20;  // What any pass needs for addresses and arithmetic.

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

// A pass's positions as columns and rows.
struct PassShape {
  enum Kind {
    kElementwise,
    kColumnReduction,  // Neighbouring elements belong to different results, as in batch norm.
    kRowReduction,     // Neighbouring elements belong to the same result, as in softmax.
  };

  explicit PassShape(const Launch& pass);

  // The shape in which a column is a vector of the domain's last axis, and rows are in the domain's order, as in the
  // result of a product. Nothing if the pass has reductions other than for each channel, or each sample and channel.
  static std::optional<PassShape> over_channels(const Launch& pass);

  // What a thread holds: a batch of rows as they were loaded and, in fp32, its accumulators and its column's values.
  int64_t registers(const Launch& pass) const;

  LoopNest nest;
  Kind kind = kElementwise;
  bool needs_64_bits = false;

  Axis columns;  // `columns` and `rows` count whole vectors.
  Axis rows;
  int64_t samples = 1;  // If above 1, each sample has columns of its own, and `rows` are those of one sample.
  int width = 1;
  std::vector<Access> accesses;  // By operand.
  std::vector<bool> varies;      // By register: whether it depends on the row.
  int batch = 1;                 // The rows that a thread loads before it computes any, to keep the memory busy.

 private:
  explicit PassShape(LoopNest loops) : nest(std::move(loops)) {}
  void arrange(const Launch& pass, const std::vector<bool>& is_row);
};

// The threads of a pass that runs on its own.
struct FusedMapping : PassShape {
  FusedMapping(const Launch& pass, const DeviceInfo& device);

  int64_t blocks() const;

  int64_t row_step = 1;  // The threads that share a column.

  // The remaining fields are for reductions. `parts` blocks share each result.
  int block_columns = 1;
  int block_rows = 1;
  int64_t parts = 1;
  int64_t resident_blocks = 1;  // The blocks on each multiprocessor that the choice of `parts` assumes.
};

}  // namespace traind::gpu
