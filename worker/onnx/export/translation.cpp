// Each of the engine's nodes becomes a few of ONNX's. Where the engine spells out what ONNX has one operator for, the
// rule for the last node looks back at the others, whose own translations are then dropped as unused.

#include "worker/onnx/export/translation.h"

#include <numbers>
#include <numeric>

#include "base/error.h"
#include "engine/graph/boundary.h"
#include "engine/ops/attention.h"
#include "engine/ops/convolution.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/reduction.h"
#include "engine/ops/view.h"
#include "engine/passes/simplify.h"
#include "worker/onnx/export/graph_builder.h"

namespace traind::onnx {
namespace {

Shape padded_to(int rank, const Shape& shape) {
  Shape padded = Shape::filled(rank - shape.rank(), 1);
  for (const int64_t extent : shape) padded.push_back(extent);
  return padded;
}

int64_t channels_of(const Shape& shape) { return shape.rank() > 0 ? shape.back() : 1; }

GraphBuilder::Attributes attributes_of(const Window& window) {
  Dims pads = window.along(&WindowAxis::padding);
  for (const int64_t padding : window.along(&WindowAxis::padding)) pads.push_back(padding);
  return {{"kernel_shape", window.along(&WindowAxis::kernel)},
          {"strides", window.along(&WindowAxis::stride)},
          {"pads", pads}};
}

class Translator {
 public:
  Translator(const Graph& graph, int64_t batch, const StateTable& state, const SafetensorsReader& trained)
      : graph_(graph), batch_(batch), state_(state), trained_(trained), onnx_(batch), held_(graph.value_count()) {}

  GraphBuilder run(const std::vector<std::string>& outputs) && {
    for (const Node& node : graph_.nodes()) {
      onnx_.set_label(node.label);
      if (node.op != &kOutput) {
        about(fmt::format("{}: {}", node.label, node.op->name), [&] { add(node); });
      } else if (const std::string& name = port_of(node); std::ranges::count(outputs, name) > 0) {
        onnx_.output(name, held(node.inputs[0]), shape(node.inputs[0]));
      }
    }
    return std::move(onnx_);
  }

 private:
  [[noreturn]] static void unsupported() { fail(ErrorCode::kUnimplemented, "it cannot be exported as ONNX"); }
  static const std::string& port_of(const Node& node) { return std::any_cast<const Port&>(node.attributes).name; }

  const Shape& shape(ValueId id) const { return graph_.type(id).shape; }
  const Node& maker(ValueId id) const { return graph_.node(graph_.producer(id)); }
  bool is_made_by(ValueId id, std::string_view op) const { return maker(id).op->name == op; }
  bool is_constant(ValueId id, double value) const {
    return is_made_by(id, "constant") && std::any_cast<const Elementwise&>(maker(id).attributes).constant == value;
  }
  bool is_permuted(ValueId id, const Dims& order) const {
    return is_made_by(id, "permute") && std::any_cast<const Dims&>(maker(id).attributes) == order;
  }
  const Held& held(ValueId id) const {
    if (held_[id].name.empty()) unsupported();
    return held_[id];
  }
  std::string plain(ValueId id) { return onnx_.view(held(id), shape(id), false); }
  std::string channels_first(ValueId id) { return onnx_.view(held(id), shape(id), true); }
  std::string number(double value) { return onnx_.floats({static_cast<float>(value)}, {}); }

  void add(const Node& node) {
    using Rule = Held (Translator::*)(const Node&);
    static const std::map<std::string_view, Rule> kRules{
        {"input", &Translator::input},
        {"state", &Translator::weight},
        {"constant", &Translator::constant},
        {"convert", &Translator::broadcast},
        {"reshape", &Translator::reshape},
        {"permute", &Translator::permute},
        {"slice", &Translator::slice},
        {"concat", &Translator::concat},
        {"add", &Translator::addition},
        {"divide", &Translator::division},
        {"select", &Translator::minimum},
        {"conv", &Translator::convolution},
        {"conv_input_gradient", &Translator::convolution},
        {"max_pool", &Translator::pool},
        {"average_pool", &Translator::pool},
        {"matmul", &Translator::product},
        {"normalize", &Translator::norm},
        {"attention", &Translator::attention},
    };
    // These are translated only as parts of a norm, a mean and a minimum.
    if (node.op->name == "moments" || node.op->name == "sum" || node.op->name == "greater") return;
    if (node.op->name == "split") return split(node);
    const auto rule = kRules.find(node.op->name);
    if (rule == kRules.end() && node.op->kind != OpKind::kElementwise) unsupported();
    held_[node.outputs[0]] = rule == kRules.end() ? elementwise(node) : (this->*rule->second)(node);
  }

  Held input(const Node& node) { return onnx_.input(port_of(node), shape(node.outputs[0])); }

  Held weight(const Node& node) {
    const StateSpec& spec = *state_.find(port_of(node));
    const Shape stored = spec.stored_shape();
    ReadFloats read = spec.contents;
    if (spec.role != StateRole::kConstant) {
      read = [&file = trained_, name = spec.name, stored] { return file.read(name, stored); };
    }
    return {onnx_.weight(spec.name, stored, std::move(read)), spec.shape, spec.channels_last};
  }

  Held constant(const Node& node) { return {number(std::any_cast<const Elementwise&>(node.attributes).constant)}; }

  Held broadcast(const Node& node) {
    const Held& x = held(node.inputs[0]);
    const Shape& result = shape(node.outputs[0]);
    if (x.shape.count() == result.count()) return x;
    const Shape from = padded_to(result.rank(), shape(node.inputs[0]));
    Shape repeats = result;
    for (int axis = 0; axis < result.rank(); ++axis) repeats[axis] /= from[axis];
    if (x.is_channels_first) repeats = permuted(repeats, channels_first_order(result.rank()));
    return {onnx_.add("Expand", {onnx_.view(x, from, x.is_channels_first), onnx_.extents(repeats)}), result,
            x.is_channels_first};
  }

  Held reshape(const Node& node) { return held(node.inputs[0]); }

  Held permute(const Node& node) {
    return {onnx_.transposed(plain(node.inputs[0]), std::any_cast<Dims>(node.attributes)), shape(node.outputs[0])};
  }

  Held slice(const Node& node) {
    const auto [axis, begin, length] = std::any_cast<Slice>(node.attributes);
    if (shape(node.inputs[0])[axis] % batch_ == 0) unsupported();
    if (const Node& joined = maker(node.inputs[0]);
        joined.op->kind == OpKind::kConcat && std::any_cast<int>(joined.attributes) == axis) {
      for (int64_t start = 0; const ValueId part : joined.inputs) {
        if (start == begin && shape(part)[axis] == length) return held(part);
        start += shape(part)[axis];
      }
    }
    return {onnx_.add("Slice", {plain(node.inputs[0]), onnx_.integers({begin}), onnx_.integers({begin + length}),
                                onnx_.integers({axis})}),
            shape(node.outputs[0])};
  }

  void split(const Node& node) {
    const Shape& part = shape(node.outputs[0]);
    const int64_t axis = std::ranges::mismatch(part, shape(node.inputs[0])).in1 - part.begin();
    const auto names = onnx_.add("Split", {plain(node.inputs[0])}, {{"axis", axis % part.rank()}}, node.outputs.size());
    for (size_t index = 0; index < names.size(); ++index) held_[node.outputs[index]] = {names[index], part};
  }

  Held concat(const Node& node) {
    const Shape& result = shape(node.outputs[0]);
    const bool first = std::ranges::all_of(node.inputs, [&](ValueId id) { return held(id).is_channels_first; });
    GraphBuilder::Inputs parts;
    for (const ValueId id : node.inputs) parts.push_back(onnx_.view(held(id), shape(id), first));
    const int axis = std::any_cast<int>(node.attributes);
    const int64_t moved = first ? inverse_order(channels_first_order(result.rank()))[axis] : axis;
    return {onnx_.add("Concat", parts, {{"axis", moved}}), result, first};
  }

  // The shape and layout to compute an elementwise op in. They are those of an operand where that is the same, so that
  // no reshape comes between a layer and its bias, norm or activation.
  Held frame_of(const Node& node) const {
    const Shape& result = shape(node.outputs[0]);
    const Held* lead = nullptr;
    bool are_others_per_channel = true;
    for (const ValueId id : node.inputs) {
      if (shape(id).count() < result.count()) {
        are_others_per_channel &= shape(id).count() == channels_of(shape(id));
      } else if (lead == nullptr || (held(id).is_channels_first && !lead->is_channels_first)) {
        lead = &held(id);
      }
    }
    if (lead == nullptr || channels_of(lead->shape) != channels_of(result)) return {.shape = result};
    return {"", are_others_per_channel ? lead->shape : result, lead->is_channels_first};
  }

  std::string operand(ValueId id, const Node& node, const Held& frame) {
    Shape own = shape(id);
    if (own.count() == frame.shape.count()) {
      own = frame.shape;
    } else if (own.rank() > 0) {
      if (frame.shape != shape(node.outputs[0])) own = {own.count()};
      if (frame.is_channels_first) own = padded_to(frame.shape.rank(), own);
    }
    return onnx_.view(held(id), own, frame.is_channels_first);
  }

  Held elementwise(const Node& node) {
    Held result = frame_of(node);
    GraphBuilder::Inputs inputs;
    for (const ValueId id : node.inputs) inputs.push_back(operand(id, node, result));
    result.name = arithmetic(node, inputs);
    return result;
  }

  std::string arithmetic(const Node& node, const GraphBuilder::Inputs& x) {
    static const std::map<std::string_view, const char*> kTypes{
        {"add", "Add"},    {"subtract", "Sub"}, {"multiply", "Mul"},
        {"divide", "Div"}, {"exp", "Exp"},      {"sigmoid", "Sigmoid"},
    };
    const std::string_view op = node.op->name;
    if (kTypes.contains(op)) return onnx_.add(kTypes.at(op), x);
    if (op == "relu") return onnx_.add("Relu", {x[0]});
    // These two are spelled as PyTorch exports them, which is what runtimes look for to fuse.
    if (op == "silu") return onnx_.add("Mul", {x[0], onnx_.add("Sigmoid", x)});
    if (op != "gelu") unsupported();
    const std::string erf = onnx_.add("Erf", {onnx_.add("Div", {x[0], number(std::numbers::sqrt2)})});
    return onnx_.add("Mul", {onnx_.add("Mul", {x[0], onnx_.add("Add", {erf, number(1)})}), number(0.5)});
  }

  Held addition(const Node& node) {
    const Held& x = held(node.inputs[0]);
    const Held& y = held(node.inputs[1]);
    const Shape& result = shape(node.outputs[0]);
    const int64_t channels = channels_of(x.shape);
    if (x.shape.count() == result.count() && shape(node.inputs[1]) == Shape{channels}) {
      if (const auto biased = onnx_.with_bias(x.name, plain(node.inputs[1]))) {
        return {*biased, x.shape, x.is_channels_first};
      }
    }
    // A feature pyramid adds each pixel of `y` to the four of `x` that it covers, by broadcasting.
    if (y.shape.rank() == 4 && x.shape == Shape{y.shape[0], 2 * y.shape[1], 2 * y.shape[2], channels} &&
        shape(node.inputs[0]) == Shape{y.shape[0] * y.shape[1], 2, y.shape[2], 2, channels} &&
        shape(node.inputs[1]) == Shape{y.shape[0] * y.shape[1], 1, y.shape[2], 1, channels}) {
      const std::string enlarged =
          onnx_.add("Resize", {onnx_.view(y, y.shape, true), "", onnx_.floats({1, 1, 2, 2}, {4})},
                    {{"mode", "nearest"}, {"coordinate_transformation_mode", "asymmetric"}, {"nearest_mode", "floor"}});
      return {onnx_.add("Add", {onnx_.view(x, x.shape, true), enlarged}), x.shape, true};
    }
    return elementwise(node);
  }

  Held division(const Node& node) {
    const ValueId total = node.inputs[0];
    if (!is_made_by(total, "sum")) return is_constant(node.inputs[1], 1) ? held(total) : elementwise(node);
    const ValueId x = maker(total).inputs[0];
    const int64_t count = shape(x).count() / shape(total).count();
    if (!is_constant(node.inputs[1], count)) unsupported();
    if (shape(total) != per_sample_and_channel(shape(x))) unsupported();
    return {onnx_.add("GlobalAveragePool", {channels_first(x)}), shape(total), true};
  }

  Held minimum(const Node& node) {
    const Node& test = maker(node.inputs[0]);
    if (test.op->name != "greater" || test.inputs != std::vector{node.inputs[2], node.inputs[1]}) unsupported();
    Held least = frame_of(test);
    least.name = onnx_.add("Min", {operand(test.inputs[0], test, least), operand(test.inputs[1], test, least)});
    return least;
  }

  Held convolution(const Node& node) {
    const auto& conv = std::any_cast<const Convolution&>(node.attributes);
    GraphBuilder::Attributes attributes = attributes_of(conv.window);
    attributes.insert(attributes.end(),
                      {{"dilations", conv.window.along(&WindowAxis::dilation)}, {"group", conv.groups}});
    return {onnx_.add(node.op == &kConv ? "Conv" : "ConvTranspose",
                      {channels_first(node.inputs[0]), channels_first(node.inputs[1])}, attributes),
            shape(node.outputs[0]), true};
  }

  Held pool(const Node& node) {
    const bool averages = node.op->name == "average_pool";
    GraphBuilder::Attributes attributes = attributes_of(std::any_cast<const Window&>(node.attributes));
    if (averages) attributes.push_back({"count_include_pad", int64_t{1}});
    return {onnx_.add(averages ? "AveragePool" : "MaxPool", {channels_first(node.inputs[0])}, attributes),
            shape(node.outputs[0]), true};
  }

  // The convolution that patch_embedding() made a product of, if `rows` are its patches.
  std::optional<Held> patch_convolution(ValueId rows, const Held& filter) {
    while (is_made_by(rows, "reshape")) rows = maker(rows).inputs[0];
    if (!is_permuted(rows, {0, 2, 1, 3})) return std::nullopt;
    const Held& x = held(maker(rows).inputs[0]);
    const Shape& kernel = filter.shape;
    if (x.shape.rank() != 4 || kernel.rank() != 4 || !filter.is_channels_first) return std::nullopt;
    const Shape result{x.shape[0], x.shape[1] / kernel[1], x.shape[2] / kernel[2], kernel[0]};
    if (shape(rows) != Shape{result[0] * result[1], result[2], kernel[1], kernel[2] * kernel[3]}) return std::nullopt;
    const Dims patch{kernel[1], kernel[2]};
    return Held{
        onnx_.add("Conv", {onnx_.view(x, x.shape, true), filter.name}, {{"kernel_shape", patch}, {"strides", patch}}),
        result, true};
  }

  Held product(const Node& node) {
    const ValueId a = node.inputs[0];
    const ValueId b = node.inputs[1];
    const Shape& result = shape(node.outputs[0]);
    const bool is_linear = is_permuted(b, {1, 0});
    if (is_linear) {
      if (const auto patches = patch_convolution(a, held(maker(b).inputs[0]))) return *patches;
      if (result[0] == batch_) {
        return {onnx_.add("Gemm", {plain(a), plain(maker(b).inputs[0])}, {{"transB", int64_t{1}}}), result};
      }
    }
    // MatMul takes the axes that were flattened into rows as they are.
    Shape unflattened = is_made_by(a, "reshape") ? shape(maker(a).inputs[0]) : shape(a);
    if (unflattened.rank() < 2 || unflattened.back() != shape(a).back()) unflattened = shape(a);
    const std::string x = onnx_.view(held(a), unflattened, false);
    unflattened.back() = result.back();
    return {onnx_.add("MatMul", {x, plain(b)}), unflattened};
  }

  Held norm(const Node& node) {
    const ValueId x = node.inputs[0];
    const ValueId mean = node.inputs[1];
    const Shape channels{shape(x).back()};
    if (shape(node.inputs[3]) != channels) unsupported();
    const std::string scale = plain(node.inputs[3]);
    const std::string shift = plain(node.inputs[4]);
    const GraphBuilder::Attributes epsilon{{"epsilon", static_cast<float>(std::any_cast<double>(node.attributes))}};
    if (!is_made_by(mean, "moments")) {
      if (shape(mean) != channels) unsupported();
      const Shape frame = frame_of(node).shape;
      const GraphBuilder::Inputs inputs{onnx_.view(held(x), frame, true), scale, shift, plain(mean),
                                        plain(node.inputs[2])};
      return {onnx_.add("BatchNormalization", inputs, epsilon), frame, true};
    }
    if (maker(mean).inputs[0] != x) unsupported();
    if (shape(mean) == per_row(shape(x))) {
      return {onnx_.add("LayerNormalization", {plain(x), scale, shift}, epsilon), shape(x)};
    }
    if (shape(mean) != per_sample_and_channel(shape(x))) unsupported();
    return {onnx_.add("InstanceNormalization", {channels_first(x), scale, shift}, epsilon), shape(x), true};
  }

  Held attention(const Node& node) {
    const auto& options = std::any_cast<const AttentionAttributes&>(node.attributes);
    if (node.inputs.size() != 3 || options.causal) unsupported();
    const Dims by_head{0, 2, 1, 3};
    const std::string queries = onnx_.transposed(plain(node.inputs[0]), by_head);
    const std::string keys = onnx_.transposed(plain(node.inputs[1]), {0, 2, 3, 1});
    const std::string values = onnx_.transposed(plain(node.inputs[2]), by_head);
    const std::string scores = onnx_.add("Mul", {onnx_.add("MatMul", {queries, keys}), number(options.scale)});
    const std::string weights = onnx_.add("Softmax", {scores}, {{"axis", int64_t{-1}}});
    return {onnx_.transposed(onnx_.add("MatMul", {weights, values}), by_head), shape(node.outputs[0])};
  }

  const Graph& graph_;
  const int64_t batch_;
  const StateTable& state_;
  const SafetensorsReader& trained_;
  GraphBuilder onnx_;
  std::vector<Held> held_;  // By ValueId.
};

// The least prime that divides no extent of the graph for one sample. In the graph for that many samples, the extents
// that it divides are then just those that grow with the batch.
int64_t telling_batch(const BuildGraph& build) {
  StateTable state;
  const Graph graph = build(1, state);
  for (int64_t batch = 2;; ++batch) {
    ValueId id = 0;
    while (id < graph.value_count() && std::gcd(graph.type(id).shape.count(), batch) == 1) ++id;
    if (id == graph.value_count()) return batch;
  }
}

}  // namespace

Export translate(const std::string& name, const BuildGraph& build, const std::vector<std::string>& outputs,
                 const SafetensorsReader& trained, const Metadata& metadata) {
  const int64_t batch = telling_batch(build);
  StateTable state;
  const Graph graph = prune(build(batch, state));
  Export result = Translator(graph, batch, state, trained).run(outputs).finish(name, metadata);
  // The graph, its pruned copy, the state's table and the builder's own.
  constexpr int64_t kBytesPerNode = 4 << 10;
  result.bytes += graph.node_count() * kBytesPerNode;
  return result;
}

}  // namespace traind::onnx
