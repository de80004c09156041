#include "engine/passes/precision.h"

#include <ranges>

#include "engine/ops/elementwise.h"

namespace traind {
namespace {

// Calls visit(input, output) for each input that the node carries on as a tensor of the same size.
template <typename Visit>
void for_each_link(const Graph& graph, const Node& node, Visit visit) {
  const OpKind kind = node.op->kind;
  if (kind == OpKind::kElementwise) {
    const ScalarOp scalar = std::any_cast<const Elementwise&>(node.attributes).scalar;
    if (scalar == ScalarOp::kExp || scalar == ScalarOp::kLog) return;
  } else if (kind != OpKind::kView && kind != OpKind::kConcat) {
    return;
  }
  for (const ValueId input : node.inputs) {
    const bool is_broadcast = graph.type(input).shape.count() < graph.type(node.outputs[0]).shape.count();
    if (kind != OpKind::kElementwise || !is_broadcast) visit(input, node.outputs[0]);
  }
}

}  // namespace

Storage choose_storage(const Graph& graph, DType precision) {
  std::vector<bool> is_operand(graph.value_count());
  std::vector<bool> reaches_kernel(graph.value_count());
  for (const Node& node : graph.nodes() | std::views::reverse) {
    if (node.op->kind == OpKind::kKernel) {
      for (const ValueId input : node.inputs) is_operand[graph.base(input)] = reaches_kernel[input] = true;
    }
    for_each_link(graph, node, [&](ValueId input, ValueId output) {
      if (reaches_kernel[output]) reaches_kernel[input] = true;
    });
  }

  Storage storage;
  std::vector<bool> from_kernel(graph.value_count());
  for (const Node& node : graph.nodes()) {
    for_each_link(graph, node, [&](ValueId input, ValueId output) {
      if (from_kernel[input]) from_kernel[output] = true;
    });
    const OpKind kind = node.op->kind;
    for (int index = 0; const ValueId value : node.outputs) {
      const DType dtype = graph.type(value).dtype;
      const DType narrow = dtype == DType::kF32 && node.op->fp32_output != index++ ? precision : dtype;
      if (kind == OpKind::kKernel) from_kernel[value] = true;
      const bool is_between = from_kernel[value] && reaches_kernel[value];
      const bool is_computed = kind == OpKind::kElementwise || kind == OpKind::kConcat;
      const bool narrows = kind == OpKind::kKernel || (is_computed && (is_operand[value] || is_between));
      storage.of_value.push_back(kind == OpKind::kView ? storage.of_value[node.inputs[0]] : narrows ? narrow : dtype);
      storage.as_operand.push_back(narrow);
    }
  }
  return storage;
}

}  // namespace traind
