#include "engine/passes/precision.h"

#include <ranges>

#include "engine/ops/elementwise.h"
#include "engine/ops/reduction.h"

namespace traind {
namespace {

// Calls visit(input, output) for each input that the node carries on as a tensor of the same size.
template <typename Visit>
void for_each_link(const Graph& graph, const Node& node, Visit visit) {
  const OpKind kind = node.op->kind;
  if (kind == OpKind::kElementwise) {
    const ScalarOp scalar = std::any_cast<const Elementwise&>(node.attributes).scalar;
    if (scalar == ScalarOp::kExp || scalar == ScalarOp::kLog || scalar == ScalarOp::kToInteger) return;
  } else if (kind != OpKind::kView && kind != OpKind::kConcat) {
    return;
  }
  for (const ValueId input : node.inputs) {
    const bool is_broadcast = graph.type(input).shape.count() < graph.type(node.outputs[0]).shape.count();
    if (kind != OpKind::kElementwise || !is_broadcast) visit(input, node.outputs[0]);
  }
}

// Whether the node applies one number to each row of a tensor, as a layer norm and its gradient do.
bool applies_row_statistic(const Graph& graph, const Node& node) {
  const Shape& shape = graph.type(node.outputs[0]).shape;
  const auto is_statistic = [&](ValueId input) { return graph.type(input).shape == per_row(shape); };
  return shape.rank() > 1 && shape.back() > 1 && std::ranges::any_of(node.inputs, is_statistic);
}

bool adds_whole_tensors(const Graph& graph, const Node& node) {
  const int64_t count = graph.type(node.outputs[0]).shape.count();
  return std::any_cast<const Elementwise&>(node.attributes).scalar == ScalarOp::kAdd &&
         std::ranges::all_of(node.inputs, [&](ValueId input) { return graph.type(input).shape.count() == count; });
}

bool casts_integers(const Node& node) {
  const auto* attributes = std::any_cast<Elementwise>(&node.attributes);
  return attributes != nullptr && attributes->scalar == ScalarOp::kFromInteger;
}

// Marks, by base value, the running sums that a layer norm reads or adds to. A sum that a kernel reads, and that is not
// added to again, does not count.
std::vector<bool> find_residual_streams(const Graph& graph, const std::vector<bool>& is_operand) {
  std::vector<bool> is_running_sum(graph.value_count());
  std::vector<bool> enters_norm(graph.value_count());
  std::vector<bool> from_norm(graph.value_count());
  for (const Node& node : graph.nodes()) {
    for_each_link(graph, node, [&](ValueId input, ValueId output) {
      if (from_norm[input]) from_norm[output] = true;
    });
    if (node.op->kind != OpKind::kElementwise) continue;
    if (applies_row_statistic(graph, node)) {
      for_each_link(graph, node,
                    [&](ValueId input, ValueId output) { enters_norm[graph.base(input)] = from_norm[output] = true; });
    }
    if (adds_whole_tensors(graph, node)) {
      for (const ValueId term : node.inputs) is_running_sum[graph.base(term)] = true;
      is_running_sum[node.outputs[0]] = !is_operand[node.outputs[0]];
    }
  }
  std::vector<bool> is_stream(graph.value_count());
  for (ValueId value = 0; value < graph.value_count(); ++value) {
    is_stream[value] = is_running_sum[value] && (enters_norm[value] || from_norm[value]);
  }
  return is_stream;
}

}  // namespace

Storage choose_storage(const Graph& graph, DType precision) {
  std::vector<bool> is_operand(graph.value_count());
  std::vector<bool> reaches_kernel(graph.value_count());
  for (const Node& node : graph.nodes() | std::views::reverse) {
    if (node.op->kind == OpKind::kKernel) {
      for (size_t index = 0; const ValueId input : node.inputs) {
        if (!node.op->reads_fp32(index++)) is_operand[graph.base(input)] = reaches_kernel[input] = true;
      }
    }
    for_each_link(graph, node, [&](ValueId input, ValueId output) {
      if (reaches_kernel[output]) reaches_kernel[input] = true;
    });
  }

  const std::vector<bool> is_stream = find_residual_streams(graph, is_operand);
  Storage storage;
  std::vector<bool> from_kernel(graph.value_count());
  for (const Node& node : graph.nodes()) {
    for_each_link(graph, node, [&](ValueId input, ValueId output) {
      if (from_kernel[input]) from_kernel[output] = true;
    });
    const OpKind kind = node.op->kind;
    for (int index = 0; const ValueId value : node.outputs) {
      const DType dtype = graph.type(value).dtype;
      const DType narrow = dtype == DType::kF32 ? precision : dtype;
      const bool is_narrow_result = kind == OpKind::kKernel && node.op->fp32_output != index++;
      if (is_narrow_result) from_kernel[value] = true;
      const bool is_between = from_kernel[value] && reaches_kernel[value];
      const bool may_narrow =
          (kind == OpKind::kElementwise || kind == OpKind::kConcat) && !is_stream[value] && !casts_integers(node);
      const bool narrows = is_narrow_result || (may_narrow && (is_operand[value] || is_between));
      storage.of_value.push_back(kind == OpKind::kView ? storage.of_value[node.inputs[0]] : narrows ? narrow : dtype);
      storage.as_operand.push_back(narrow);
      storage.is_twinned.push_back(is_stream[value] && is_operand[value] && narrow != dtype);
    }
  }
  return storage;
}

}  // namespace traind
