#include "engine/passes/autodiff.h"

#include <unordered_map>

#include "base/error.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/reduction.h"

namespace traind {
namespace {

// Marks the leaves and every floating-point value that depends on one.
std::vector<bool> find_dependents(const Graph& graph, const Values& leaves) {
  std::vector<bool> depends(graph.value_count());
  for (const Value leaf : leaves) depends[leaf.id()] = true;
  for (const Node& node : graph.nodes()) {
    if (node.op->gradient == nullptr || std::ranges::none_of(node.inputs, [&](ValueId id) { return depends[id]; })) {
      continue;
    }
    for (const ValueId output : node.outputs) depends[output] = is_float(graph.type(output).dtype);
  }
  return depends;
}

class BackwardWalk {
 public:
  BackwardWalk(Value loss, const Values& leaves)
      : graph_(loss.graph()), wanted_(find_dependents(graph_, leaves)), gradients_(graph_.value_count()) {
    if (wanted_[loss.id()]) gradients_[loss.id()] = constant_like(loss, 1);
  }

  // Final once every consumer of `value` has been visited.
  Value gradient(Value value) const {
    const Value found = gradients_[value.id()];
    return found ? found : broadcast(constant_like(value, 0), value.shape());
  }

  void visit(const Node& node) {
    Values output_gradients;
    for (const ValueId output : node.outputs) output_gradients.push_back(gradients_[output]);
    if (node.op->gradient == nullptr || std::ranges::none_of(output_gradients, &Value::operator bool)) return;

    const Application application{handles(node.inputs), handles(node.outputs), node.attributes};
    const Values terms = node.op->gradient(application, output_gradients);
    for (size_t i = 0; i < terms.size(); ++i) {
      if (terms[i] && wanted_[node.inputs[i]]) accumulate(application.inputs[i], terms[i]);
    }
  }

 private:
  Values handles(const std::vector<ValueId>& ids) const {
    Values values;
    for (const ValueId id : ids) values.emplace_back(graph_, id);
    return values;
  }

  // Adding each term as soon as it exists keeps one partial sum alive, however wide the fan-in.
  void accumulate(Value value, Value term) {
    term = sum(term, value.shape());
    Value& total = gradients_[value.id()];
    total = total ? total + term : term;
  }

  Graph& graph_;
  std::vector<bool> wanted_;
  Values gradients_;
};

}  // namespace

Values differentiate(Value loss, const Values& leaves, const GradientReady& on_ready) {
  if (loss.shape().rank() != 0) refuse("the loss must be a scalar, not {}", to_string(loss.type()));
  Graph& graph = loss.graph();
  std::unordered_multimap<NodeId, size_t> leaves_at;
  for (size_t leaf = 0; leaf < leaves.size(); ++leaf) leaves_at.emplace(graph.producer(leaves[leaf].id()), leaf);

  const NodeId last = graph.node_count() - 1;
  BackwardWalk walk(loss, leaves);
  Values results(leaves.size());
  for (NodeId id = last; id >= 0; --id) {
    const Node& node = graph.node(id);
    graph.set_label(node.label);
    walk.visit(node);
    for (auto [entry, end] = leaves_at.equal_range(id); entry != end; ++entry) {
      const size_t leaf = entry->second;
      results[leaf] = walk.gradient(leaves[leaf]);
      if (on_ready) on_ready(leaf, results[leaf]);
    }
  }
  return results;
}

}  // namespace traind
