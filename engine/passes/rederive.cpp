#include "engine/passes/rederive.h"

#include <limits>

#include "engine/graph/boundary.h"

namespace traind {
namespace {

// A stretch is the nodes up to and including a kKernel op, such as a convolution. No fused kernel spans two. A value
// that is in memory and was used within this many stretches is read again, not recomputed. One that is expensive to
// recompute, such as a residual sum, has the longer limit.
constexpr int kRecentStretches = 2;
constexpr int kRecentStretchesIfExpensive = 8;
// Limits on the cost of recomputing a value: its nodes, and the bytes read for each byte of the value.
constexpr int kMostNodes = 16;
constexpr int64_t kMostReads = 2;

// How to compute a value from values that stay in memory.
struct Derivation {
  std::vector<ValueId> sources;  // Leaves out broadcast sources, which cost little to keep.
  int nodes = 0;
  NodeId valid_until = std::numeric_limits<NodeId>::max();  // The first write of a state that it reads.
};

// Decides which values are derived where they are used. All tables are by base value.
class Analysis {
 public:
  explicit Analysis(const Graph& graph) : graph_(graph), values_(graph.value_count()) {
    int stretch = 0;
    for (NodeId id = 0; id < graph.node_count(); ++id) {
      const Node& node = graph.node(id);
      if (node.op->kind != OpKind::kView) note_uses(id, stretch);
      if (node.op->kind == OpKind::kKernel) ++stretch;
    }
    for (const Node& node : graph.nodes()) {
      if (node.op->kind == OpKind::kElementwise || node.op->kind == OpKind::kConcat) decide(node);
    }
  }

  bool is_derived(ValueId value) const { return values_[graph_.base(value)].derivation.has_value(); }

  // Whether deriving the value reads more than loading it would.
  bool is_expensive(ValueId value) const {
    return bytes_of(values_[value].derivation->sources) > graph_.type(value).bytes();
  }

 private:
  struct Facts {
    int stretch = 0;
    NodeId last_use = 0;
    bool used_later = false;  // Whether another stretch uses the value.
    bool must_stay = false;
    NodeId overwritten_at = std::numeric_limits<NodeId>::max();
    std::optional<Derivation> derivation;
  };

  bool is_broadcast(ValueId input, const Node& user) const {
    return user.op->kind == OpKind::kElementwise &&
           graph_.type(input).shape.count() < graph_.type(user.outputs[0]).shape.count();
  }

  void note_uses(NodeId id, int stretch) {
    const Node& node = graph_.node(id);
    for (const ValueId output : node.outputs) values_[output].stretch = stretch;
    for (const ValueId input : node.inputs) {
      Facts& facts = values_[graph_.base(input)];
      facts.last_use = id;
      facts.used_later |= facts.stretch != stretch;
      facts.must_stay |= is_broadcast(input, node);
      // Nested concats share one buffer, so keeping them all costs no more than keeping the last.
      if (node.op->kind == OpKind::kConcat && graph_.node(graph_.producer(input)).op->kind == OpKind::kConcat) {
        facts.must_stay = values_[node.outputs[0]].must_stay = true;
      }
    }
    if (node.op == &kAssign) values_[node.inputs[1]].overwritten_at = id;
  }

  void decide(const Node& node) {
    const ValueId value = node.outputs[0];
    Facts& facts = values_[value];
    if (facts.must_stay) return;
    Derivation derivation = derive(node);
    if (!facts.used_later || is_worthwhile(derivation, value)) facts.derivation = std::move(derivation);
  }

  Derivation derive(const Node& node) const {
    Derivation result{.nodes = 1};
    const auto add_source = [&](ValueId source) {
      if (result.nodes <= kMostNodes && std::ranges::count(result.sources, source) == 0) {
        result.sources.push_back(source);
      }
    };
    for (const ValueId input : node.inputs) {
      const Facts& facts = values_[graph_.base(input)];
      if (facts.derivation) {
        result.nodes = std::min(result.nodes + facts.derivation->nodes, kMostNodes + 1);
        result.valid_until = std::min(result.valid_until, facts.derivation->valid_until);
        std::ranges::for_each(facts.derivation->sources, add_source);
      } else {
        result.valid_until = std::min(result.valid_until, facts.overwritten_at);
        if (!is_broadcast(input, node)) add_source(graph_.base(input));
      }
    }
    return result;
  }

  bool is_worthwhile(const Derivation& derivation, ValueId value) const {
    const NodeId last_use = values_[value].last_use;
    const int64_t bytes = graph_.type(value).bytes();
    std::vector<ValueId> kept_for_it = derivation.sources;
    std::erase_if(kept_for_it, [&](ValueId source) { return values_[source].last_use >= last_use; });
    return derivation.nodes <= kMostNodes && derivation.valid_until > last_use &&
           bytes_of(derivation.sources) <= kMostReads * bytes && 2 * bytes_of(kept_for_it) <= bytes;
  }

  int64_t bytes_of(const std::vector<ValueId>& values) const {
    int64_t total = 0;
    for (const ValueId value : values) total += graph_.type(value).bytes();
    return total;
  }

  const Graph& graph_;
  std::vector<Facts> values_;
};

class Rewriter {
 public:
  explicit Rewriter(const Graph& graph) : graph_(graph), analysis_(graph), latest_(graph.value_count()) {}

  Graph run() && {
    for (const Node& node : graph_.nodes()) {
      // A view of a derived value is made where it is used, of the copy that is current there.
      if (node.op->kind != OpKind::kView || !analysis_.is_derived(node.outputs[0])) emit(node);
      if (node.op->kind == OpKind::kKernel) ++stretch_;
    }
    verify(result_);
    return std::move(result_);
  }

 private:
  struct Copy {
    Value value;
    int stretch = 0;  // The stretch of the copy's last use.
    bool in_memory = false;
  };

  void emit(const Node& node) {
    const OpKind kind = node.op->kind;
    Values inputs;
    for (const ValueId input : node.inputs) {
      inputs.push_back(fetch(input, kind == OpKind::kKernel || kind == OpKind::kView));
    }
    result_.set_label(node.label);
    const Values outputs = result_.add(*node.op, inputs, node.attributes);
    for (size_t i = 0; i < outputs.size(); ++i) latest_[node.outputs[i]] = {outputs[i], stretch_};
  }

  Value fetch(ValueId value, bool from_memory) {
    Copy& copy = latest_[value];
    if (analysis_.is_derived(value) && (graph_.base(value) != value || !serves(value, from_memory))) {
      emit(graph_.node(graph_.producer(value)));
    }
    copy.stretch = stretch_;
    copy.in_memory |= from_memory;
    return copy.value;
  }

  bool serves(ValueId value, bool from_memory) const {
    const int age = stretch_ - latest_[value].stretch;
    const int oldest = analysis_.is_expensive(value) ? kRecentStretchesIfExpensive : from_memory ? kRecentStretches : 0;
    return age == 0 || (latest_[value].in_memory && age <= oldest);
  }

  const Graph& graph_;
  const Analysis analysis_;
  std::vector<Copy> latest_;  // By value of the old graph.
  int stretch_ = 0;
  Graph result_;
};

}  // namespace

Graph rederive(const Graph& graph) { return Rewriter(graph).run(); }

}  // namespace traind
