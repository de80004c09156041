#include "engine/graph/boundary.h"

#include "base/error.h"

namespace traind {
namespace {

Types port_type(const Types& /*inputs*/, const std::any& attributes) {
  const TensorType& type = std::any_cast<const Port&>(attributes).type;
  if (std::ranges::any_of(type.shape, [](int64_t extent) { return extent < 1; })) {
    refuse("{} has no elements", to_string(type));
  }
  return {type};
}

std::string port_name(const std::any& attributes) { return std::any_cast<const Port&>(attributes).name; }

Types infer_assign(const Types& inputs, const std::any& /*attributes*/) {
  if (inputs[0] != inputs[1]) refuse("the value and the state differ in type");
  return {};
}

}  // namespace

const OpDef kInput{.name = "input", .kind = OpKind::kSource, .infer = port_type, .describe = port_name};
const OpDef kState{.name = "state", .kind = OpKind::kSource, .infer = port_type, .describe = port_name};
const OpDef kOutput{
    .name = "output",
    .kind = OpKind::kSink,
    .infer = [](const Types&, const std::any&) { return Types{}; },
    .describe = port_name,
};
const OpDef kAssign{.name = "assign", .kind = OpKind::kSink, .infer = infer_assign};

Value input(Graph& graph, std::string name, const TensorType& type) {
  return graph.add(kInput, {}, Port{std::move(name), type}).front();
}

Value state(Graph& graph, std::string name, const TensorType& type) {
  return graph.add(kState, {}, Port{std::move(name), type}).front();
}

void output(std::string name, Value value) { value.graph().add(kOutput, {value}, Port{std::move(name), value.type()}); }

void assign(Value target, Value value) { value.graph().add(kAssign, {value, target}); }

}  // namespace traind
