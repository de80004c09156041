#include "engine/graph/graph.h"

#include "base/error.h"

namespace traind {

const TensorType& Value::type() const { return graph_->type(id_); }

Values Graph::add(const OpDef& op, const Values& inputs, std::any attributes) {
  Node node{.op = &op, .attributes = std::move(attributes), .label = label_};
  for (const Value input : inputs) {
    if (!input || &input.graph() != this) fail(ErrorCode::kInternal, "{}: an input is not from this graph", op.name);
    node.inputs.push_back(input.id());
  }

  Types results;
  try {
    results = op.infer(types(node.inputs), node.attributes);
  } catch (const Error& error) {
    std::string operands;
    for (const Value input : inputs) operands += (operands.empty() ? "" : ", ") + to_string(input.type());
    fail(error.code(), "{}{}{}({}): {}", label_, label_.empty() ? "" : ": ", op.name, operands, error.what());
  }

  Values outputs;
  for (const TensorType& type : results) {
    const ValueId id = value_count();
    values_.push_back({type, node_count(), op.kind == OpKind::kView ? base(node.inputs[0]) : id});
    node.outputs.push_back(id);
    outputs.emplace_back(*this, id);
  }
  nodes_.push_back(std::move(node));
  return outputs;
}

Types Graph::types(const std::vector<ValueId>& ids) const {
  Types result;
  result.reserve(ids.size());
  for (const ValueId id : ids) result.push_back(type(id));
  return result;
}

Values no_gradient(const Application& op, const Values& /*output_gradients*/) {
  const Graph& graph = op.outputs[0].graph();
  fail(ErrorCode::kUnimplemented, "{} has no gradient", graph.node(graph.producer(op.outputs[0].id())).op->name);
}

Value apply(const OpDef& op, const Values& inputs, std::any attributes) {
  return inputs.front().graph().add(op, inputs, std::move(attributes)).front();
}

}  // namespace traind
