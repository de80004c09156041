#include "engine/ops/gather.h"

#include <limits>
#include <set>

#include "base/error.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/integer.h"
#include "engine/ops/reduction.h"
#include "engine/ops/view.h"

namespace traind {
namespace {

Types infer_gather(const Types& inputs, const std::any& /*attributes*/) {
  const auto& [dtype, table] = inputs[0];
  const Shape& indices = inputs[1].shape;
  if (dtype == DType::kU8 || inputs[1].dtype != DType::kI32) refuse("the indices must be i32, and the table not u8");
  if (table.rank() != 3 || indices.rank() != 3 || !broadcasts_to(indices, {table[0], indices[1], table[2]})) {
    refuse("the inputs must be [outer,rows,inner] and [outer or 1,count,inner or 1]");
  }
  constexpr int64_t kMost = std::numeric_limits<int32_t>::max();
  if (std::max(table[1], indices[1]) > kMost) refuse("there can be at most {} rows, and as many indices", kMost);
  return {{dtype, {table[0], indices[1], table[2]}}};
}

Types infer_gather_gradient(const Types& inputs, const std::any& attributes) {
  const auto& [dtype, dy] = inputs[0];
  const TensorType table{dtype, {dy[0], std::any_cast<int64_t>(attributes), dy[2]}};
  if (!is_float(dtype) || infer_gather({table, inputs[1]}, {})[0] != inputs[0]) {
    refuse("the terms must be floating-point, with one row for each index");
  }
  return {table};
}

Values gather_gradient(const Application& op, const Values& dy) {
  return {apply(kGatherGradient, {dy[0], op.inputs[1]}, op.inputs[0].shape()[1])};
}

// [all before the axis, the axis, all after it].
Shape around(const Shape& shape, int axis) {
  if (axis < 0 || axis >= shape.rank()) refuse("cannot gather along axis {} of {}", axis, to_string(shape));
  const std::span<const int64_t> extents(shape.begin(), shape.end());
  return {Shape(extents.first(axis)).count(), shape[axis], Shape(extents.subspan(axis + 1)).count()};
}

// Finds each sample's first fault.
class Faults {
 public:
  Faults(Graph& graph, int64_t batch) : graph_(graph), batch_(batch) {}

  IndexFaults total() const { return {total_ ? broadcast(total_, {batch_}) : Value(), problems_}; }

  // The faults that are added from now on are of this kind.
  void begin(std::string problem) { problems_.push_back(std::move(problem)); }

  void add(Value faults) {
    const Shape& shape = faults.shape();
    const bool has_samples = shape.rank() > 0 && shape[0] % batch_ == 0;
    const Value counts = has_samples
                             ? reshape(sum(reshape(faults, {batch_, shape.count() / batch_}), {batch_, 1}), {batch_})
                             : sum(faults, {});
    const Value numbers = nonzero(counts) * static_cast<double>(problems_.size());
    total_ = total_ ? select(total_, total_, numbers) : numbers;
  }

  // Goes back through reshapes and concats, before which the indices are more likely to begin with the batch.
  void add_indices(Value indices, int64_t rows) {
    if (!checked_.emplace(indices.id(), rows).second) return;
    const Node& node = graph_.node(graph_.producer(indices.id()));
    if (node.op == &kReshape || node.op->kind == OpKind::kConcat) {
      for (const ValueId part : node.inputs) add_indices({graph_, part}, rows);
      return;
    }
    const auto bound = [&](int64_t value) { return constant_like(indices, static_cast<double>(value)); };
    add(greater(indices, bound(rows - 1)) + greater(bound(-rows), indices));
  }

 private:
  std::vector<std::string> problems_;
  Graph& graph_;
  int64_t batch_;
  std::set<std::pair<ValueId, int64_t>> checked_;  // Indices, with the rows of their table.
  Value total_;
};

}  // namespace

const OpDef kGather{
    .name = "gather",
    .kind = OpKind::kKernel,
    .infer = infer_gather,
    .gradient = gather_gradient,
    .fp32_output = 0,
    .fp32_inputs = 0b11,
};

const OpDef kGatherGradient{
    .name = "gather_gradient",
    .kind = OpKind::kKernel,
    .infer = infer_gather_gradient,
    .gradient = [](const Application& op, const Values& dy) { return Values{apply(kGather, {dy[0], op.inputs[1]})}; },
    .fp32_output = 0,
    .fp32_inputs = 0b11,
};

Value gather(Value table, Value indices, int axis) {
  const Shape& shape = table.shape();
  const Value rows =
      apply(kGather, {reshape(table, around(shape, axis)), reshape(indices, {1, indices.shape().count(), 1})});
  Shape result(std::span(shape.begin(), axis));
  for (const int64_t extent : indices.shape()) result.push_back(extent);
  for (int after = axis + 1; after < shape.rank(); ++after) result.push_back(shape[after]);
  return reshape(rows, result);
}

Value gather_elements(Value x, Value indices, int axis) {
  Shape spread = indices.shape();
  const Shape given = around(spread, axis);
  if (spread.rank() != x.shape().rank()) {
    refuse("indices of {} cannot gather elements of {}", to_string(spread), to_string(x.shape()));
  }
  for (int other = 0; other < spread.rank(); ++other) {
    if (other != axis && spread[other] != 1 && spread[other] != x.shape()[other]) x = slice(x, other, 0, spread[other]);
  }
  Shape result = x.shape();
  result[axis] = spread[axis];
  // The kernels broadcast over all the axes on one side, or over none of them.
  for (int other = 0; other < spread.rank(); ++other) {
    if (given[other < axis ? 0 : 2] > 1) spread[other] = result[other];
  }
  const Value lines = reshape(broadcast(indices, spread), around(spread, axis));
  return reshape(apply(kGather, {reshape(x, around(x.shape(), axis)), lines}), result);
}

IndexFaults index_faults(Graph& graph, int64_t batch) {
  Faults faults(graph, batch);
  for (NodeId id = 0, count = graph.node_count(); id < count; ++id) {
    const Node& node = graph.node(id);
    if (node.op == &kGather || node.op == &kGatherGradient) {
      const int64_t rows = graph.type((node.op == &kGather ? node.inputs : node.outputs)[0]).shape[1];
      faults.begin(fmt::format("an index outside the {} rows of {:?}", rows, node.label));
      faults.add_indices({graph, node.inputs[1]}, rows);
    } else if (const Value wrapped = overflows(graph, node)) {
      faults.begin(fmt::format("an integer that overflows 32 bits in {:?}", node.label));
      faults.add(wrapped);
    }
  }
  return faults.total();
}

}  // namespace traind
