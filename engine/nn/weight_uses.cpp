#include "engine/nn/weight_uses.h"

#include <algorithm>

#include "engine/graph/boundary.h"
#include "engine/ops/convolution.h"
#include "engine/ops/matmul.h"
#include "engine/ops/view.h"

namespace traind {
namespace {

// A split is expanded into slices only after differentiation.
bool is_split(const Node& node) { return node.op->name == "split"; }
bool gives_views(const Node& node) { return node.op->kind == OpKind::kView || is_split(node); }

std::optional<Layout> layout_of(const Graph& graph, ValueId view, const Layout& source) {
  const Node& node = graph.node(graph.producer(view));
  if (!is_split(node)) return node.op->view(source, node.attributes);
  const Shape& part = graph.type(view).shape;
  const auto axis = static_cast<int>(std::ranges::mismatch(part, source.shape).in1 - part.begin());
  if (axis == part.rank()) return source;
  return slice(source, axis, (std::ranges::find(node.outputs, view) - node.outputs.begin()) * part[axis], part[axis]);
}

struct Origin {
  const Port* state = nullptr;   // Null if the value is computed.
  std::optional<Layout> layout;  // Empty if the views take a copy.
};

Origin origin_of(const Graph& graph, ValueId value) {
  std::vector<ValueId> views;
  for (; gives_views(graph.node(graph.producer(value))); value = graph.node(graph.producer(value)).inputs[0]) {
    views.push_back(value);
  }
  const Node& source = graph.node(graph.producer(value));
  if (source.op != &kState) return {};
  Origin origin{std::any_cast<Port>(&source.attributes), Layout::dense(graph.type(value).shape)};
  for (auto view = views.rbegin(); view != views.rend() && origin.layout; ++view) {
    origin.layout = layout_of(graph, *view, *origin.layout);
  }
  return origin;
}

WeightUse::Kind kind_of(const Node& node, size_t input, Value operand) {
  if (input != 1) return WeightUse::kOther;
  if (node.op == &kMatmul && block_viewed_by(operand)) return WeightUse::kLinear;
  const bool is_plain = node.op == &kConv && std::any_cast<const Convolution&>(node.attributes).groups == 1;
  return is_plain && tensor_viewed_by(operand) ? WeightUse::kConvolution : WeightUse::kOther;
}

}  // namespace

std::optional<WeightBlock> block_viewed_by(Value matrix) {
  const auto [state, layout] = origin_of(matrix.graph(), matrix.id());
  if (!layout || state->type.shape.rank() < 2) return std::nullopt;
  const int64_t width = state->type.shape.count() / state->type.shape[0];
  for (const int down : {1, 0}) {
    const int across = 1 - down;
    WeightBlock block{.weight = state->name,
                      .first_row = layout->offset / width,
                      .rows = layout->shape[down],
                      .first_column = layout->offset % width,
                      .columns = layout->shape[across],
                      .is_transposed = down == 1};
    const bool has_rows = block.rows == 1 || layout->strides[down] == width;
    const bool has_columns = block.columns == 1 || layout->strides[across] == 1;
    if (has_rows && has_columns && block.first_column + block.columns <= width) return block;
  }
  return std::nullopt;
}

std::optional<std::string> tensor_viewed_by(Value value) {
  const auto [state, layout] = origin_of(value.graph(), value.id());
  if (!layout || layout->shape != state->type.shape || !layout->is_dense()) return std::nullopt;
  return state->name;
}

std::vector<WeightUse> weight_uses(Graph& graph) {
  std::vector<WeightUse> uses;
  for (const Node& node : graph.nodes()) {
    for (size_t input = 0; input < node.inputs.size() && !gives_views(node); ++input) {
      const Port* state = origin_of(graph, node.inputs[input]).state;
      if (state == nullptr) continue;
      uses.push_back({state->name, kind_of(node, input, {graph, node.inputs[input]}), {graph, node.inputs[0]}});
    }
  }
  return uses;
}

}  // namespace traind
