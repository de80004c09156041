#include <unordered_set>

#include "base/error.h"
#include "engine/graph/boundary.h"

namespace traind {

void verify(const Graph& graph) {
  std::unordered_set<std::string> names;
  std::vector<bool> overwritten(graph.value_count());
  for (const Node& node : graph.nodes()) {
    const auto expect = [&](bool holds, std::string_view problem) {
      if (!holds) fail(ErrorCode::kInternal, "invalid graph: {} in `{}`", problem, to_string(graph, node));
    };
    expect(node.op->infer(graph.types(node.inputs), node.attributes) == graph.types(node.outputs), "a wrong type");
    for (const ValueId input : node.inputs) {
      expect(!overwritten[graph.base(input)], "a bucket or a state is used after it was written");
    }
    if (const auto* port = std::any_cast<Port>(&node.attributes)) {
      expect(names.insert(port->name).second, "a name is used twice");
    }
    if (node.op->kind == OpKind::kCollective) {
      const OpKind source = graph.node(graph.producer(node.inputs[0])).op->kind;
      expect(source == OpKind::kConcat || source == OpKind::kCollective, "a collective's input is not a bucket");
      overwritten[node.inputs[0]] = true;
    }
    if (node.op == &kAssign) {
      const ValueId value = node.inputs[0];
      const ValueId target = node.inputs[1];
      expect(graph.node(graph.producer(target)).op == &kState, "the target is not a state");
      expect(graph.base(value) != target, "a state is written from its own memory");
      overwritten[target] = true;
    }
  }
}

}  // namespace traind
