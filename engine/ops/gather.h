#pragma once

// Reads at computed indices, which are i32. A negative index counts from the end. One that is out of range reads the
// nearest row, so that no kernel leaves its table; index_faults() finds those.

#include "engine/graph/graph.h"

namespace traind {

// The table is [outer, rows, inner], of floats or i32. The indices are [outer or 1, count, inner or 1].
// y[o, n, i] = table[o, indices[o, n, i], i]. Both ops work in fp32 at any precision, so no table is copied to 16 bits.
extern const OpDef kGather;  // table, indices -> y

// Attributes: the table's rows, an int64_t. The order in which it adds depends only on the indices.
extern const OpDef kGatherGradient;  // dy, indices -> the table's gradient

// The row that kernels read for an index.
constexpr int64_t gathered_row(int64_t index, int64_t rows) {
  return std::clamp<int64_t>(index < 0 ? index + rows : index, 0, rows - 1);
}

// As ONNX's Gather: the result has the axes of `indices` in the place of `axis`.
Value gather(Value table, Value indices, int axis = 0);

// As ONNX's GatherElements: the result has the shape of `indices`. Along other axes than `axis` they may be shorter
// than `x`, but an extent of 1 broadcasts.
Value gather_elements(Value x, Value indices, int axis);

struct IndexFaults {
  // f32 [batch]: for each sample the number, from 1, of the first of `problems` that it has, or else 0.
  Value failed;
  // Such as: an index outside the 10 rows of "table".
  std::vector<std::string> problems;
};

// Checks the nodes so far for an index out of range, and for integer arithmetic that wraps. A fault in a tensor that
// does not begin with the batch counts for all samples. `failed` is unset if no node can have one.
IndexFaults index_faults(Graph& graph, int64_t batch);

}  // namespace traind
