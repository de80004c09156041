#include <fmt/core.h>

#include "engine/graph/graph.h"

namespace traind {

std::string to_string(const Graph& graph, const Node& node) {
  std::string line;
  for (const ValueId output : node.outputs) {
    line +=
        fmt::format("%{}: {}{}", output, to_string(graph.type(output)), output == node.outputs.back() ? " = " : ", ");
  }
  line += node.op->name;
  for (const ValueId input : node.inputs) line += fmt::format(" %{}", input);
  if (node.op->describe != nullptr) line += fmt::format(" {{{}}}", node.op->describe(node.attributes));
  if (!node.label.empty()) line += "  # " + node.label;
  return line;
}

std::string to_string(const Graph& graph) {
  std::string text;
  for (const Node& node : graph.nodes()) text += to_string(graph, node) + '\n';
  return text;
}

}  // namespace traind
