#include "engine/passes/lower.h"

#include <map>
#include <ranges>
#include <unordered_map>

#include "base/error.h"
#include "engine/graph/boundary.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/reduction.h"
#include "engine/ops/view.h"

namespace traind {
namespace {

// Collects one fused launch.
class FusedLaunch {
 public:
  explicit FusedLaunch(const Shape& domain) : kernel_{.domain = domain} {}

  int emit(Instruction instruction) {
    kernel_.instructions.push_back(std::move(instruction));
    return static_cast<int>(kernel_.instructions.size()) - 1;
  }

  int load(const View& view) {
    inputs_.push_back(view);
    return emit({.op = ScalarOp::kLoad, .input = static_cast<int>(inputs_.size()) - 1});
  }

  void store(int source, const std::vector<View>& views, Reduction reduction = Reduction::kNone) {
    kernel_.stores.push_back({source, static_cast<int>(outputs_.size()), reduction});
    outputs_.insert(outputs_.end(), views.begin(), views.end());
  }

  Launch finish(std::string label) && {
    return {&kFused, std::move(kernel_), std::move(inputs_), std::move(outputs_), std::move(label)};
  }

 private:
  FusedKernel kernel_;
  std::vector<View> inputs_;
  std::vector<View> outputs_;
};

// For views of one shape. The stride of an axis of extent 1 means nothing.
bool is_same_memory(const View& a, const View& b) {
  return a.buffer == b.buffer && a.layout.offset == b.layout.offset &&
         a.layout.strides_over(a.layout.shape) == b.layout.strides_over(a.layout.shape);
}

class Lowering {
 public:
  Lowering(const Graph& graph, const std::vector<Group>& groups, const Storage& storage)
      : graph_(graph), groups_(groups), storage_(storage), views_(graph.value_count()), escapes_(graph.value_count()) {}

  Program run() && {
    for (const Group& group : groups_) {
      for (const NodeId id : group) {
        const Node& node = graph_.node(id);
        for (const ValueId input : node.inputs) {
          if (!std::ranges::binary_search(group, graph_.producer(input))) escapes_[input] = true;
        }
      }
    }
    // The outermost concat comes first, so that those nested in it find their places.
    for (const Node& node : graph_.nodes() | std::views::reverse) {
      if (node.op->kind == OpKind::kConcat) reserve_slices(node);
    }
    for (const Group& group : groups_) lower_group(group);
    return std::move(program_);
  }

 private:
  void lower_group(const Group& group) {
    const Node& node = graph_.node(group.front());
    switch (node.op->kind) {
      case OpKind::kSource:
        views_[node.outputs[0]] = port(node, node.op == &kState ? BufferKind::kState : BufferKind::kInput);
        return;
      case OpKind::kElementwise:
      case OpKind::kReduction:
      case OpKind::kSink: return lower_fused(group);
      case OpKind::kView: return lower_view(node);
      case OpKind::kConcat: return lower_concat(node);
      case OpKind::kKernel: return lower_kernel(node);
      case OpKind::kCollective: return lower_collective(node);
      case OpKind::kComposite: fail(ErrorCode::kInternal, "{} was not expanded before lowering", node.op->name);
    }
  }

  void lower_fused(const Group& group) {
    FusedLaunch launch(domain_of(graph_, graph_.node(group.front())));
    std::unordered_map<ValueId, int> registers;
    const auto read = [&](ValueId value) {
      if (!registers.contains(value)) registers[value] = fetch(launch, value);
      return registers[value];
    };
    for (const NodeId id : group) {
      const Node& node = graph_.node(id);
      if (node.op == &kAssign) {
        launch.store(read(node.inputs[0]), {*views_[node.inputs[1]]});
      } else if (node.op == &kOutput) {
        launch.store(read(node.inputs[0]), {port(node, BufferKind::kOutput)});
      } else if (node.op->kind == OpKind::kReduction) {
        const int source = read(node.inputs[0]);
        launch.store(source, homes(node), std::any_cast<const Reduce&>(node.attributes).reduction);
      } else {
        Instruction instruction{.op = std::any_cast<const Elementwise&>(node.attributes).scalar};
        for (const ValueId input : node.inputs) instruction.arguments.push_back(read(input));
        const int result = registers[node.outputs[0]] = launch.emit(std::move(instruction));
        if (escapes_[node.outputs[0]]) launch.store(result, homes(node));
        if (storage_.is_twinned[node.outputs[0]]) launch.store(result, {add_twin(node)});
      }
    }
    program_.launches.push_back(std::move(launch).finish(graph_.node(group.back()).label));
  }

  void lower_view(const Node& node) {
    const ValueId input = node.inputs[0];
    const bool in_place = views_[input] && node.op->view(views_[input]->layout, node.attributes);
    View view = in_place ? *views_[input] : dense_copy(input, storage_.of_value[input], node);
    view.layout = *node.op->view(view.layout, node.attributes);
    views_[node.outputs[0]] = view;

    const auto twin = twins_.find(input);
    if (twin == twins_.end()) return;
    if (const std::optional<Layout> layout = node.op->view(twin->second.layout, node.attributes)) {
      twins_[node.outputs[0]] = {twin->second.buffer, twin->second.dtype, *layout};
    }
  }

  void lower_kernel(const Node& node) {
    Launch launch{.op = node.op, .attributes = node.attributes, .outputs = homes(node), .label = node.label};
    for (const ValueId input : node.inputs) {
      launch.inputs.push_back(operand(input, node, node.op->reads_fp32(launch.inputs.size())));
    }
    program_.launches.push_back(std::move(launch));
  }

  // The value in a type and a layout that the kernel reads.
  View operand(ValueId value, const Node& kernel, bool is_wide) {
    const std::optional<View> view = twins_.contains(value) && !is_wide ? twins_[value] : views_[value];
    const DType dtype = is_wide ? graph_.type(value).dtype : storage_.as_operand[value];
    if (view && view->dtype == dtype && (kernel.op->reads_strided || view->layout.is_dense())) return *view;
    if (is_wide || !kernel.op->reads_strided || !is_permutation_of_base(value)) return dense_copy(value, dtype, kernel);
    // A transposed weight is converted in the order that it lies in, and its copy is read transposed. Other views of
    // the weight make their own copies: one that lasted until the backward pass would raise the least budget.
    const ValueId base = graph_.base(value);
    const auto [entry, is_new] = copies_of_base_.try_emplace(value);
    if (is_new) copy(base, entry->second = temporary(base, dtype, kernel), kernel);
    return {entry->second.buffer, dtype, views_[value]->layout};
  }

  // Whether the value is all of a dense tensor that starts its buffer, in another order.
  bool is_permutation_of_base(ValueId value) const {
    const std::optional<View>& view = views_[value];
    const std::optional<View>& base = views_[graph_.base(value)];
    return view && base && view->buffer == base->buffer && !view->layout.is_dense() &&
           base->layout == Layout::dense(base->layout.shape) &&
           base->layout.shape.count() == view->layout.shape.count();
  }

  void lower_collective(const Node& node) {
    const View bucket = *(views_[node.outputs[0]] = views_[node.inputs[0]]);
    program_.launches.push_back({.op = node.op, .inputs = {bucket}, .outputs = {bucket}, .label = node.label});
  }

  // Calls visit(part, the slice of the concat's output that it fills).
  template <typename Visit>
  void for_each_slice(const Node& concat, Visit visit) {
    const int axis = std::any_cast<int>(concat.attributes);
    const View whole = homes(concat).front();
    int64_t begin = 0;
    for (const ValueId part : concat.inputs) {
      const int64_t length = graph_.type(part).shape[axis];
      visit(part, View{whole.buffer, whole.dtype, slice(whole.layout, axis, begin, length)});
      begin += length;
    }
  }

  void reserve_slices(const Node& concat) {
    for_each_slice(concat, [&](ValueId part, const View& target) { reserve(part, target); });
  }

  // Has the value, or the one that it is a reshape of, written to `target` if its producer can do that.
  void reserve(ValueId value, const View& target) {
    if (views_[value] || is_constant(graph_, value) || storage_.of_value[value] != target.dtype) return;
    const Node& node = graph_.node(graph_.producer(value));
    if (node.op != &kReshape) {
      if (can_write(node, target)) views_[value] = target;
    } else if (const auto layout = kReshape.view(target.layout, graph_.type(node.inputs[0]).shape)) {
      reserve(node.inputs[0], {target.buffer, target.dtype, *layout});
    }
  }

  // A kernel's inputs are live beside all of the buffer that it writes. If that is larger than its outputs together,
  // copying them there afterwards takes less memory.
  bool can_write(const Node& node, const View& target) const {
    if (node.op->kind == OpKind::kElementwise || node.op->kind == OpKind::kConcat) return true;
    if (!node.op->writes_strided || target.layout.strides_over(target.layout.shape).back() > 1) return false;
    int64_t count = 0;
    for (const ValueId output : node.outputs) count += graph_.type(output).shape.count();
    return program_.buffers[target.buffer].bytes <= count * size_of(target.dtype);
  }

  void lower_concat(const Node& concat) {
    for_each_slice(concat, [&](ValueId part, const View& target) {
      if (!views_[part] || !is_same_memory(*views_[part], target)) copy(part, target, concat);
    });
  }

  // The views that the node writes: those reserved for it, or new buffers.
  std::vector<View> homes(const Node& node) {
    std::vector<View> result;
    for (const ValueId output : node.outputs) {
      if (!views_[output]) views_[output] = temporary(output, storage_.of_value[output], node);
      result.push_back(*views_[output]);
    }
    return result;
  }

  View add_twin(const Node& node) {
    const ValueId value = node.outputs[0];
    return twins_[value] = temporary(value, storage_.as_operand[value], node);
  }

  // Made once for a value and type, so that the forward and backward passes share a weight's 16-bit copy.
  View dense_copy(ValueId value, DType dtype, const Node& user) {
    const auto [entry, is_new] = copies_.try_emplace({value, dtype});
    if (is_new) copy(value, entry->second = temporary(value, dtype, user), user);
    return entry->second;
  }

  void copy(ValueId value, const View& target, const Node& user) {
    FusedLaunch launch(target.layout.shape);
    launch.store(fetch(launch, value), {target});
    program_.launches.push_back(std::move(launch).finish(user.label));
  }

  int fetch(FusedLaunch& launch, ValueId value) const {
    if (!is_constant(graph_, value)) return launch.load(*views_[value]);
    const auto& attributes = std::any_cast<const Elementwise&>(graph_.node(graph_.producer(value)).attributes);
    const int number = launch.emit({.op = ScalarOp::kConstant, .constant = attributes.constant});
    return graph_.type(value).dtype == DType::kI32 ? launch.emit({ScalarOp::kToInteger, {number}}) : number;
  }

  View port(const Node& node, BufferKind kind) {
    const auto& [name, type] = std::any_cast<const Port&>(node.attributes);
    return allocate(kind, type, name);
  }

  View temporary(ValueId value, DType dtype, const Node& user) {
    return allocate(BufferKind::kTemporary, {dtype, graph_.type(value).shape}, user.label);
  }

  View allocate(BufferKind kind, const TensorType& type, const std::string& name) {
    return {program_.add_buffer({kind, type.bytes(), name}), type.dtype, Layout::dense(type.shape)};
  }

  const Graph& graph_;
  const std::vector<Group>& groups_;
  const Storage& storage_;
  std::map<std::pair<ValueId, DType>, View> copies_;
  std::unordered_map<ValueId, View> copies_of_base_;
  std::unordered_map<ValueId, View> twins_;  // What kernels read in place of the twinned values and their views.
  std::vector<std::optional<View>> views_;   // By value.
  std::vector<bool> escapes_;                // By value: whether a node outside its group reads it.
  Program program_;
};

}  // namespace

Program lower(const Graph& graph, const std::vector<Group>& groups, const Storage& storage) {
  return Lowering(graph, groups, storage).run();
}

}  // namespace traind
