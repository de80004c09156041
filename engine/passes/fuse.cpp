#include "engine/passes/fuse.h"

#include <map>

#include "engine/graph/boundary.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/reduction.h"

namespace traind {
namespace {

// Below this many positions a kernel costs its launch, not its traffic.
constexpr int64_t kSmallDomain = 4096;
// How many open groups a small group tries to merge with. Trying all would take quadratic time on a long graph.
constexpr int kMostTried = 512;

Shape without_leading_ones(const Shape& shape) {
  return Shape(std::span(std::ranges::find_if(shape, [](int64_t extent) { return extent != 1; }), shape.end()));
}

// A group stays open, and can grow, until something outside it needs one of its values. So no open group depends on
// another, any two of them can merge without making a cycle, and they can be closed in any order.
class Fuser {
 public:
  Fuser(const Graph& graph, int max_nodes)
      : graph_(graph),
        max_nodes_(max_nodes),
        group_of_(graph.node_count(), kNone),
        position_of_(graph.node_count(), kNone),
        readers_(graph.value_count()) {}

  std::vector<Group> run() && {
    for (NodeId id = 0; id < graph_.node_count(); ++id) {
      const Node& node = graph_.node(id);
      if (is_fusible(node)) {
        if (!node.outputs.empty() && is_constant(graph_, node.outputs[0])) continue;
        if (!join_closed_group(id)) add_fusible(id);
        continue;
      }
      if (node.op->kind == OpKind::kKernel) close_all();
      for (const ValueId input : node.inputs) close_group_of(graph_.producer(input));
      close({id});
      if (node.op->kind == OpKind::kKernel) first_joinable_ = std::ssize(closed_);
    }
    close_all();
    return std::move(closed_);
  }

 private:
  static constexpr NodeId kNone = -1;

  struct OpenGroup {
    Group nodes;
    Shape domain;
    std::optional<Shape> reduced_to;
  };

  // A small step that follows from a closed kernel's values goes into that kernel, and needs no launch of its own.
  bool join_closed_group(NodeId id) {
    const Node& node = graph_.node(id);
    const Shape domain = domain_of(graph_, node);
    if (node.op->kind != OpKind::kElementwise || domain.count() > kSmallDomain) return false;
    int64_t latest = kNone;
    for (const ValueId input : node.inputs) {
      if (is_constant(graph_, input)) continue;
      const NodeId producer = graph_.producer(input);
      if (position_of_[producer] == kNone) return false;
      latest = std::max(latest, position_of_[producer]);
    }
    if (latest < first_joinable_) return false;
    Group& group = closed_[latest];
    const auto is_elementwise_or_sink = [&](NodeId member) {
      return is_fusible(graph_.node(member)) && graph_.node(member).op->kind != OpKind::kReduction;
    };
    if (std::ssize(group) >= max_nodes_ || !std::ranges::all_of(group, is_elementwise_or_sink) ||
        domain_of(graph_, graph_.node(group.front())) != domain) {
      return false;
    }
    group.push_back(id);
    position_of_[id] = latest;
    return true;
  }

  void add_fusible(NodeId id) {
    const Node& node = graph_.node(id);
    OpenGroup group{.nodes = {id}, .domain = domain_of(graph_, node)};
    if (node.op->kind == OpKind::kReduction)
      group.reduced_to = without_leading_ones(graph_.type(node.outputs[0]).shape);

    if (node.op == &kAssign) close_before_write(node);
    for (const ValueId input : node.inputs) {
      // A reduction's result exists only once its whole kernel has run.
      const NodeId producer = graph_.producer(input);
      if (graph_.node(producer).op->kind == OpKind::kReduction) close_group_of(producer);
    }
    for (const ValueId input : node.inputs) {
      if (!absorb(group, graph_.producer(input))) close_group_of(graph_.producer(input));
    }
    for (const ValueId input : node.inputs) {
      // Joining the last reader of a full-sized input saves a pass over it.
      std::vector<NodeId>& readers = readers_[graph_.base(input)];
      const bool is_full = graph_.type(input).shape.count() == group.domain.count();
      if (is_full && !readers.empty()) absorb(group, readers.back());
      readers.push_back(id);
    }
    for (const NodeId member : group.nodes) group_of_[member] = id;
    open_.emplace(id, std::move(group));
  }

  // Every reader of a state must run before the write. The kernel that writes it may read it too, but only at the
  // position that it is writing, which a view does not promise.
  void close_before_write(const Node& write) {
    const ValueId target = write.inputs[1];
    const NodeId writer = group_of_[graph_.producer(write.inputs[0])];
    for (const NodeId reader : readers_[target]) {
      const auto is_view = [&](ValueId input) { return input != target && graph_.base(input) == target; };
      if (group_of_[reader] != writer || std::ranges::any_of(graph_.node(reader).inputs, is_view)) {
        close_group_of(reader);
      }
    }
  }

  // Moves the open group that holds `member` into `group`, if there is one and they fit in one kernel.
  bool absorb(OpenGroup& group, NodeId member) {
    const auto found = open_.find(group_of_[member]);
    if (found == open_.end()) return false;
    const OpenGroup& other = found->second;
    if (other.domain != group.domain || std::ssize(group.nodes) + std::ssize(other.nodes) > max_nodes_ ||
        (group.reduced_to && other.reduced_to && group.reduced_to != other.reduced_to)) {
      return false;
    }
    group.nodes.insert(group.nodes.end(), other.nodes.begin(), other.nodes.end());
    if (other.reduced_to) group.reduced_to = other.reduced_to;
    open_.erase(found);
    return true;
  }

  void close_group_of(NodeId member) {
    auto entry = open_.extract(group_of_[member]);
    if (!entry) return;
    OpenGroup& group = entry.mapped();
    if (group.domain.count() <= kSmallDomain) {
      auto other = open_.begin();
      for (int tried = 0; tried < kMostTried && other != open_.end(); ++tried) absorb(group, (other++)->first);
    }
    std::ranges::sort(group.nodes);
    close(std::move(group.nodes));
  }

  void close(Group group) {
    for (const NodeId member : group) position_of_[member] = std::ssize(closed_);
    closed_.push_back(std::move(group));
  }

  void close_all() {
    while (!open_.empty()) close_group_of(open_.begin()->first);
  }

  const Graph& graph_;
  int max_nodes_;
  std::vector<NodeId> group_of_;              // By node: the newest node of its group.
  std::vector<int64_t> position_of_;          // By node: where its group is in closed_.
  int64_t first_joinable_ = 0;                // The first position after the latest convolution or the like.
  std::vector<std::vector<NodeId>> readers_;  // By base value: the fusible nodes so far that read its memory.
  std::map<NodeId, OpenGroup> open_;          // By newest node.
  std::vector<Group> closed_;
};

}  // namespace

bool is_fusible(const Node& node) {
  const OpKind kind = node.op->kind;
  return kind == OpKind::kElementwise || kind == OpKind::kReduction || kind == OpKind::kSink;
}

bool is_constant(const Graph& graph, ValueId value) {
  const auto* attributes = std::any_cast<Elementwise>(&graph.node(graph.producer(value)).attributes);
  return attributes != nullptr && attributes->scalar == ScalarOp::kConstant;
}

Shape domain_of(const Graph& graph, const Node& node) {
  return without_leading_ones(
      graph.type(node.op->kind == OpKind::kElementwise ? node.outputs[0] : node.inputs[0]).shape);
}

std::vector<Group> fuse(const Graph& graph, int max_nodes) { return Fuser(graph, max_nodes).run(); }

}  // namespace traind
