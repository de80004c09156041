#include "engine/passes/simplify.h"

#include <bit>
#include <map>

#include "engine/graph/boundary.h"
#include "engine/ops/elementwise.h"

namespace traind {
namespace {

// Builds a graph in which each node is replaced by what `emit(result, node id, its inputs)` returns for its outputs.
template <typename Emit>
Graph rewrite(const Graph& graph, Emit emit) {
  Graph result;
  Values replacements(graph.value_count());
  for (NodeId id = 0; id < graph.node_count(); ++id) {
    const Node& node = graph.node(id);
    Values inputs;
    for (const ValueId input : node.inputs) inputs.push_back(replacements[input]);
    result.set_label(node.label);
    const Values outputs = emit(result, id, inputs);
    for (size_t i = 0; i < outputs.size(); ++i) replacements[node.outputs[i]] = outputs[i];
  }
  verify(result);
  return result;
}

// All that decides an elementwise node's value.
std::vector<int64_t> signature(const Node& node, const Values& inputs, const TensorType& type) {
  const auto& attributes = std::any_cast<const Elementwise&>(node.attributes);
  std::vector<int64_t> key{static_cast<int64_t>(attributes.scalar), std::bit_cast<int64_t>(attributes.constant),
                           static_cast<int64_t>(type.dtype), type.shape.rank()};
  key.insert(key.end(), type.shape.begin(), type.shape.end());
  for (const Value input : inputs) key.push_back(input.id());
  return key;
}

}  // namespace

Graph expand_composites(const Graph& graph) {
  return rewrite(graph, [&](Graph& result, NodeId id, const Values& inputs) {
    const Node& node = graph.node(id);
    if (node.op->kind == OpKind::kComposite) return node.op->expand({.inputs = inputs, .attributes = node.attributes});
    return result.add(*node.op, inputs, node.attributes);
  });
}

Graph merge_duplicates(const Graph& graph) {
  std::map<std::vector<int64_t>, Values> scalars;
  std::map<std::vector<int64_t>, Values> tensors;
  return rewrite(graph, [&](Graph& result, NodeId id, const Values& inputs) {
    const Node& node = graph.node(id);
    if (node.op->kind != OpKind::kElementwise) {
      tensors.clear();
      return result.add(*node.op, inputs, node.attributes);
    }
    const TensorType& type = graph.type(node.outputs[0]);
    Values& known = (type.shape.rank() == 0 ? scalars : tensors)[signature(node, inputs, type)];
    if (known.empty()) known = result.add(*node.op, inputs, node.attributes);
    return known;
  });
}

Graph prune(const Graph& graph) {
  std::vector<bool> needed(graph.node_count());
  for (NodeId id = graph.node_count() - 1; id >= 0; --id) {
    const Node& node = graph.node(id);
    if (node.op->kind == OpKind::kSink || node.op == &kInput) needed[id] = true;
    if (!needed[id]) continue;
    for (const ValueId input : node.inputs) needed[graph.producer(input)] = true;
  }
  return rewrite(graph, [&](Graph& result, NodeId id, const Values& inputs) {
    return needed[id] ? result.add(*graph.node(id).op, inputs, graph.node(id).attributes) : Values{};
  });
}

}  // namespace traind
