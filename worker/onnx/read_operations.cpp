#include <fmt/format.h>

#include <ranges>

#include "base/error.h"
#include "worker/onnx/model_file.h"
#include "worker/onnx/operators/operators.h"

namespace traind::onnx {
namespace {

Operation operation_of(const ModelFile& file, const pb::NodeProto& node) {
  Operation operation{node.op_type(),
                      name_of(node),
                      {node.input().begin(), node.input().end()},
                      {node.output().begin(), node.output().end()}};
  for (const pb::AttributeProto& attribute : node.attribute()) {
    const auto set = [&](const Tensor& value) { operation.numbers[attribute.name()] = value; };
    const auto& floats = attribute.floats();
    switch (attribute.type()) {
      case pb::AttributeProto::FLOAT: set(Tensor::scalar(attribute.f())); break;
      case pb::AttributeProto::INT: set(Tensor::list({attribute.i()}).reshaped({})); break;
      case pb::AttributeProto::FLOATS:
        set(Tensor::constant(Element::kFloat, {floats.size()}, {floats.begin(), floats.end()}));
        break;
      case pb::AttributeProto::INTS: set(Tensor::list({attribute.ints().begin(), attribute.ints().end()})); break;
      case pb::AttributeProto::TENSOR: set(file.constant(attribute.t())); break;
      case pb::AttributeProto::STRING: operation.texts[attribute.name()] = attribute.s(); break;
      default:
        refuse("the attribute {:?} of node {:?} is of a type that is not supported", attribute.name(), operation.name);
    }
  }
  return operation;
}

// A graph that is being read: the whole one, or a branch of an If.
struct Branch {
  const pb::GraphProto& graph;
  const Branch* outer = nullptr;
  Guards guards;
  // The names that the branch's own values get. Two branches may use one name.
  std::map<std::string, std::string> renamed;

  const std::string& resolved(const std::string& name) const {
    const auto found = renamed.find(name);
    return found != renamed.end() ? found->second : (outer != nullptr ? outer->resolved(name) : name);
  }
};

class Reader {
 public:
  explicit Reader(const ModelFile& file) : file_(file) {}

  std::vector<Operation> run() && {
    add_nodes({file_.proto().graph()});
    refuse_unsupported();
    return std::move(operations_);
  }

 private:
  void add_nodes(const Branch& branch) {
    for (const pb::NodeProto& node : branch.graph.node()) {
      if (node.output().empty()) continue;
      const std::string type = is_standard(node.domain()) ? node.op_type() : node.domain() + "." + node.op_type();
      if (type == "If") {
        for (const bool holds : {true, false}) add_branch(node, branch, holds);
      } else if (find_operator(type) == nullptr) {
        unsupported_[type].push_back(name_of(node));
      } else if (unsupported_.empty()) {
        Operation& operation = operations_.emplace_back(operation_of(file_, node));
        for (std::string& name : operation.inputs) name = branch.resolved(name);
        for (std::string& name : operation.outputs) name = branch.resolved(name);
        operation.guards = branch.guards;
      }
    }
  }

  // Each branch ends in copies to the If's outputs, so the one that runs makes them.
  void add_branch(const pb::NodeProto& choice, const Branch& outer, bool holds) {
    const std::string_view key = holds ? "then_branch" : "else_branch";
    const auto found = std::ranges::find(choice.attribute(), key, &pb::AttributeProto::name);
    if (choice.input_size() != 1 || found == choice.attribute().end() ||
        found->g().output_size() != choice.output_size()) {
      refuse("node {:?} (If) needs a condition, and two branches with as many outputs as it has", name_of(choice));
    }
    Branch branch{found->g(), &outer, outer.guards};
    branch.guards.emplace_back(outer.resolved(choice.input(0)), holds);
    const int number = ++branches_;
    const auto rename = [&](const std::string& name) {
      return name.empty() ? name : branch.renamed[name] = fmt::format("{}/branch_{}", name, number);
    };
    for (const pb::TensorProto& tensor : branch.graph.initializer()) {
      operations_.push_back({.type = "Constant",
                             .name = tensor.name(),
                             .outputs = {rename(tensor.name())},
                             .numbers = {{"value", file_.constant(tensor)}}});
    }
    for (const pb::NodeProto& node : branch.graph.node()) std::ranges::for_each(node.output(), rename);
    add_nodes(branch);
    for (int index = 0; index < choice.output_size(); ++index) {
      operations_.push_back({.type = "Identity",
                             .name = name_of(choice),
                             .inputs = {branch.resolved(branch.graph.output(index).name())},
                             .outputs = {outer.resolved(choice.output(index))},
                             .guards = branch.guards});
    }
  }

  void refuse_unsupported() {
    constexpr size_t kNodesNamed = 3;
    constexpr size_t kTypesNamed = 100;
    std::vector<std::string> entries;
    for (auto& [type, nodes] : unsupported_ | std::views::take(kTypesNamed)) {
      const size_t count = nodes.size();
      nodes.resize(std::min(count, kNodesNamed));
      entries.push_back(fmt::format("{} (node{} {:?}{})", type, count > 1 ? "s" : "", fmt::join(nodes, ", "),
                                    count > kNodesNamed ? fmt::format(" and {} more", count - kNodesNamed) : ""));
    }
    if (!entries.empty()) refuse("the graph has operators that traind does not support: {}", fmt::join(entries, "; "));
  }

  const ModelFile& file_;
  std::vector<Operation> operations_;
  std::map<std::string, std::vector<std::string>> unsupported_;
  int branches_ = 0;
};

}  // namespace

std::vector<Operation> read_operations(const ModelFile& file) { return Reader(file).run(); }

}  // namespace traind::onnx
