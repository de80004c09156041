#pragma once

#include <deque>

#include "engine/graph/op.h"

namespace traind {

struct Node {
  const OpDef* op;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
  std::any attributes;
  std::string label;  // The layer that the node belongs to.
};

// A step as single-assignment values. Nodes are only appended, and run in that order, so it is always topological.
// References to nodes and types stay valid as the graph grows.
class Graph {
 public:
  // If the op refuses its inputs, this throws, naming the layer, the op and the types, and the graph is unchanged.
  Values add(const OpDef& op, const Values& inputs, std::any attributes = {});

  // Labels the nodes added from now on.
  void set_label(std::string label) { label_ = std::move(label); }

  int node_count() const { return static_cast<int>(nodes_.size()); }
  int value_count() const { return static_cast<int>(values_.size()); }
  const std::deque<Node>& nodes() const { return nodes_; }
  const Node& node(NodeId id) const { return nodes_[id]; }
  const TensorType& type(ValueId id) const { return values_[id].type; }
  Types types(const std::vector<ValueId>& ids) const;
  NodeId producer(ValueId id) const { return values_[id].producer; }

  // The value whose memory `id` is a view of; `id` itself if it is no view.
  ValueId base(ValueId id) const { return values_[id].base; }

 private:
  struct ValueInfo {
    TensorType type;
    NodeId producer;
    ValueId base;
  };

  std::deque<Node> nodes_;
  std::deque<ValueInfo> values_;
  std::string label_;
};

// Adds an op that has one output to the graph of its first input.
Value apply(const OpDef& op, const Values& inputs, std::any attributes = {});

// The gradient rule of an op that must not be differentiated, such as another op's gradient kernel. It throws.
Values no_gradient(const Application& op, const Values& output_gradients);

// Throws kInternal, naming the node, unless types agree with the ops' rules, names are unique, and no state is read or
// written after it has been written.
void verify(const Graph& graph);

// One line a node: "%2: f32[4,8] = add %0 %1  # layer1.0".
std::string to_string(const Graph& graph);
std::string to_string(const Graph& graph, const Node& node);

}  // namespace traind
