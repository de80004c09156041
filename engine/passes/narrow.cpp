#include "engine/passes/narrow.h"

#include <algorithm>

#include "engine/ops/attention.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/matmul.h"
#include "engine/ops/normalization.h"
#include "engine/ops/reduction.h"
#include "engine/ops/view.h"

namespace traind {
namespace {

// The elements [:, index, :] of a tensor that is seen as [outer, extent, the rest]. A reshape leaves them the same.
struct Part {
  int64_t outer;
  int64_t extent;
  int64_t index;

  bool operator==(const Part&) const = default;

  // The one axis that `extent` lies in, if there is one.
  std::optional<int> axis_in(const Shape& shape) const {
    int64_t before = 1;
    for (int axis = 0; axis < shape.rank() && outer % before == 0; ++axis) {
      before *= shape[axis];
      if (before % (outer * extent) == 0) return axis;
    }
    return std::nullopt;
  }

  Shape narrowed(Shape shape) const {
    shape[*axis_in(shape)] /= extent;
    return shape;
  }

  Value cut_from(Value x) const {
    const int axis = *axis_in(x.shape());
    if (x.shape()[axis] == extent) return slice(x, axis, index, 1);
    const Value seen = reshape(x, {outer, extent, x.shape().count() / (outer * extent)});
    return reshape(slice(seen, 1, index, 1), narrowed(x.shape()));
  }
};

// The part of each input that a node reads. Unset means the whole input.
using Reads = std::vector<std::optional<Part>>;

Reads reads_for_all(const Graph& graph, const Node& node) {
  if (node.op != &kSlice) return Reads(node.inputs.size());
  const auto [axis, begin, length] = std::any_cast<Slice>(node.attributes);
  const Shape& shape = graph.type(node.inputs[0]).shape;
  if (length > 1 || shape[axis] == 1) return Reads(1);
  return {Part{Shape(std::span(shape.begin(), axis)).count(), shape[axis], begin}};
}

bool treats_queries_alike(const Node& attention, const Types& inputs) {
  const std::optional<int> bias = attention_bias_input(kAttention, inputs.size());
  return !std::any_cast<AttentionAttributes>(attention.attributes).causal && (!bias || inputs[*bias].shape[2] == 1);
}

// Empty if the node cannot compute `part` of its outputs by itself.
Reads reads_for(const Graph& graph, const Node& node, const Part& part) {
  const Shape& shape = graph.type(node.outputs[0]).shape;
  const int axis = *part.axis_in(shape);
  const Types inputs = graph.types(node.inputs);
  const auto is_aligned = [&](const Shape& input) {
    return input.rank() == shape.rank() && std::equal(shape.begin(), shape.begin() + axis + 1, input.begin());
  };
  if (node.op == &kReshape && part.axis_in(inputs[0].shape)) return {part};
  if (node.op->kind == OpKind::kReduction && is_aligned(inputs[0].shape)) return {part};
  if (node.op == &kMatmul && axis == 0) return {part, std::nullopt};
  if (node.op == &kAttention && axis == 1 && treats_queries_alike(node, inputs)) {
    Reads reads(inputs.size());
    reads[0] = part;
    return reads;
  }

  const auto* elementwise = std::any_cast<Elementwise>(&node.attributes);
  if (node.op != &kNormalize && (elementwise == nullptr || elementwise->scalar == ScalarOp::kCopy)) return {};
  Reads reads;
  for (const TensorType& input : inputs) {
    const bool is_broadcast = Layout::dense(input.shape).strides_over(shape)[axis] == 0;
    if (!is_broadcast && !is_aligned(input.shape)) return {};
    reads.push_back(is_broadcast ? std::nullopt : std::optional(part));
  }
  return reads;
}

struct Need {
  bool is_read = false;
  std::optional<Part> part;  // The part of its outputs that the node computes. Unset means all.
  Reads reads;
};

std::vector<Need> find_needs(const Graph& graph, Value result) {
  std::vector<Need> needs(graph.node_count());
  needs[graph.producer(result.id())].is_read = true;
  for (NodeId id = graph.node_count() - 1; id >= 0; --id) {
    const Node& node = graph.node(id);
    Need& need = needs[id];
    if (!need.is_read) continue;
    if (need.part) need.reads = reads_for(graph, node, *need.part);
    if (need.reads.empty()) need = {true, std::nullopt, reads_for_all(graph, node)};
    for (size_t index = 0; index < node.inputs.size(); ++index) {
      Need& source = needs[graph.producer(node.inputs[index])];
      const bool agrees = !source.is_read || source.part == need.reads[index];
      source = {true, agrees ? need.reads[index] : std::nullopt};
    }
  }
  return needs;
}

std::any narrowed_attributes(const Node& node, const Part& part) {
  if (node.op == &kReshape) return part.narrowed(std::any_cast<const Shape&>(node.attributes));
  const auto* reduce = std::any_cast<Reduce>(&node.attributes);
  return reduce != nullptr ? Reduce{reduce->reduction, part.narrowed(reduce->result)} : node.attributes;
}

}  // namespace

Value narrow(Value result) {
  Graph& graph = result.graph();
  if (std::ranges::any_of(graph.nodes(), [](const Node& node) { return node.op->kind == OpKind::kSink; }))
    return result;
  const std::vector<Need> needs = find_needs(graph, result);
  Values replacements(graph.value_count());
  const auto current = [&](ValueId id) { return replacements[id] ? replacements[id] : Value(graph, id); };
  const auto is_narrow = [&](ValueId id) { return needs[graph.producer(id)].part.has_value(); };
  const auto is_replaced = [&](ValueId id) { return static_cast<bool>(replacements[id]); };

  for (NodeId id = 0; id < std::ssize(needs); ++id) {
    const Node& node = graph.node(id);
    const auto& [is_read, part, reads] = needs[id];
    if (!is_read || (!part && std::ranges::none_of(node.inputs, is_replaced))) continue;
    graph.set_label(node.label);
    Values inputs;
    for (size_t index = 0; index < node.inputs.size(); ++index) {
      const Value input = current(node.inputs[index]);
      inputs.push_back(reads[index] && !is_narrow(node.inputs[index]) ? reads[index]->cut_from(input) : input);
    }
    const bool is_cut = !part && reads[0];  // A slice whose input is already narrowed becomes that input.
    const Values outputs =
        is_cut ? inputs : graph.add(*node.op, inputs, part ? narrowed_attributes(node, *part) : node.attributes);
    for (size_t index = 0; index < outputs.size(); ++index) replacements[node.outputs[index]] = outputs[index];
  }
  return current(result.id());
}

}  // namespace traind
