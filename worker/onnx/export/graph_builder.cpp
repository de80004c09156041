#include "worker/onnx/export/graph_builder.h"

#include <fmt/format.h>

#include "base/error.h"
#include "engine/ops/view.h"

namespace traind::onnx {
namespace {

// The oldest that has LayerNormalization.
constexpr int64_t kOpset = 17;
constexpr int64_t kIrVersion = 8;

void add_attribute(pb::NodeProto& node, const Attribute& given) {
  pb::AttributeProto& attribute = *node.add_attribute();
  attribute.set_name(given.name);
  if (const auto* integer = std::get_if<int64_t>(&given.value)) {
    attribute.set_type(pb::AttributeProto::INT);
    attribute.set_i(*integer);
  } else if (const auto* number = std::get_if<float>(&given.value)) {
    attribute.set_type(pb::AttributeProto::FLOAT);
    attribute.set_f(*number);
  } else if (const auto* text = std::get_if<std::string>(&given.value)) {
    attribute.set_type(pb::AttributeProto::STRING);
    attribute.set_s(*text);
  } else {
    attribute.set_type(pb::AttributeProto::INTS);
    for (const int64_t element : std::get<Dims>(given.value)) attribute.add_ints(element);
  }
}

Shape onnx_shape(const Shape& shape, bool channels_first) {
  return channels_first ? permuted(shape, channels_first_order(shape.rank())) : shape;
}

// Layouts with the same result have their elements in the same order. It is empty for the engine's own order.
Dims samples_and_channels(const Shape& shape, bool channels_first) {
  const bool moves = channels_first && shape.rank() > 2 && shape.back() > 1 && shape[0] * shape.back() < shape.count();
  return moves ? Dims{shape[0], shape.back()} : Dims{};
}

std::vector<float> transposed_matrix(const std::vector<float>& matrix, int64_t rows, int64_t columns) {
  constexpr int64_t kRowsInCache = 16;
  std::vector<float> result(matrix.size());
  for (int64_t first = 0; first < rows; first += kRowsInCache) {
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t row = first; row < std::min(first + kRowsInCache, rows); ++row) {
        result[column * rows + row] = matrix[row * columns + column];
      }
    }
  }
  return result;
}

}  // namespace

Dims channels_first_order(int rank) {
  Dims order;
  for (int axis = 0; axis < rank; ++axis) order.push_back(axis == 0 ? 0 : axis == 1 ? rank - 1 : axis - 1);
  return order;
}

Held GraphBuilder::input(const std::string& name, const Shape& shape) {
  describe(*graph_.add_input(), name, shape);
  return {name, shape, shape.rank() > 3};
}

void GraphBuilder::output(const std::string& name, const Held& x, const Shape& shape) {
  renamed_[view(x, shape, shape.rank() > 3)] = name;
  describe(*graph_.add_output(), name, shape);
}

std::string GraphBuilder::weight(const std::string& name, const Shape& shape, ReadFloats read) {
  declare(name, pb::TensorProto::FLOAT, shape);
  weights_[name] = std::move(read);
  return name;
}

std::string GraphBuilder::floats(const std::vector<float>& values, const Shape& shape) {
  const std::string name = fmt::format("f32{}/{}", to_string(shape), fmt::join(values, ","));
  set_floats(declare(name, pb::TensorProto::FLOAT, shape), values);
  return name;
}

std::string GraphBuilder::integers(const Dims& values) {
  const std::string name = fmt::format("i64/{}", fmt::join(values, ","));
  declare(name, pb::TensorProto::INT64, {values.rank()}).set_raw_data(values.begin(), values.rank() * sizeof(int64_t));
  return name;
}

std::string GraphBuilder::extents(const Shape& shape) {
  if (shape.count() % batch_ != 0) return integers(shape);
  if (shape[0] != batch_) fail(ErrorCode::kUnimplemented, "the batch is not the first axis of {}", to_string(shape));
  const std::string samples = add("Shape", {graph_.input(0).name()}, {{"end", int64_t{1}}});
  return add("Concat", {samples, integers(Dims(std::span(shape.begin() + 1, shape.end())))}, {{"axis", int64_t{0}}});
}

std::string GraphBuilder::add(const char* type, const Inputs& inputs, const Attributes& attributes) {
  return add(type, inputs, attributes, 1).front();
}

std::vector<std::string> GraphBuilder::add(const char* type, const Inputs& inputs, const Attributes& attributes,
                                           size_t outputs) {
  pb::NodeProto node;
  node.set_op_type(type);
  for (const std::string& input : inputs) node.add_input(input);
  for (const Attribute& attribute : attributes) add_attribute(node, attribute);
  const auto& names = insert(std::move(node), outputs).output();
  return {names.begin(), names.end()};
}

std::optional<std::string> GraphBuilder::with_bias(const std::string& x, const std::string& bias) {
  const auto maker = makers_.find(x);
  if (maker == makers_.end()) return std::nullopt;
  pb::NodeProto node = graph_.node(maker->second);
  if (node.input_size() != 2 || !(node.op_type() == "Gemm" || node.op_type().starts_with("Conv"))) return std::nullopt;
  node.add_input(bias);
  return insert(std::move(node), 1).output(0);
}

std::string GraphBuilder::transposed(const std::string& x, const Dims& order) {
  if (!weights_.contains(x) || order != Dims{1, 0}) return add("Transpose", {x}, {{"perm", order}});
  const Shape shape = shape_of(initialisers_.at(x));
  return weight(x + "_transposed", permuted(shape, order),
                [read = weights_.at(x), shape] { return transposed_matrix(read(), shape[0], shape[1]); });
}

std::string GraphBuilder::view(const Held& x, const Shape& shape, bool channels_first) {
  const Dims had = samples_and_channels(x.shape, x.is_channels_first);
  const Dims wanted = samples_and_channels(shape, channels_first);
  const Shape from = onnx_shape(x.shape, x.is_channels_first);
  if (had == wanted) return reshaped(x.name, from, onnx_shape(shape, channels_first));
  if (had.rank() > 0) {
    return view({transposed(x.name, inverse_order(channels_first_order(from.rank()))), x.shape}, shape, channels_first);
  }
  return transposed(reshaped(x.name, from, shape), channels_first_order(shape.rank()));
}

Export GraphBuilder::finish(const std::string& name, const std::map<std::string, std::string>& metadata) && {
  for (pb::NodeProto& node : *graph_.mutable_node()) {
    for (auto* values : {node.mutable_input(), node.mutable_output()}) {
      for (std::string& value : *values) value = renamed_.contains(value) ? renamed_[value] : value;
    }
  }
  for (const auto& [key, tensor] : initialisers_) *graph_.add_initializer() = tensor;
  sort_nodes(graph_);
  // Only those that are still read stay, in the order of their first readers.
  graph_.clear_initializer();
  for (const pb::NodeProto& node : graph_.node()) {
    for (const std::string& input : node.input()) {
      if (auto entry = initialisers_.extract(input)) graph_.add_initializer()->Swap(&entry.mapped());
    }
  }
  graph_.set_name(name);

  pb::ModelProto model;
  model.set_ir_version(kIrVersion);
  model.set_producer_name("traind");
  pb::OperatorSetIdProto& opset = *model.add_opset_import();
  opset.set_domain("");
  opset.set_version(kOpset);
  model.mutable_graph()->Swap(&graph_);
  for (const auto& [key, value] : metadata) set_metadata(model, key, value);
  return export_of(std::move(model), std::move(weights_));
}

const pb::NodeProto& GraphBuilder::insert(pb::NodeProto node, size_t outputs) {
  node.clear_name();
  node.clear_output();
  const int index = graph_.node_size();
  const auto [twin, is_new] = twins_.emplace(fmt::format("{} {}", outputs, node.SerializeAsString()), index);
  if (!is_new) return graph_.node(twin->second);
  node.set_name(fmt::format("{}/{}_{}", label_, node.op_type(), index));
  for (size_t output = 0; output < outputs; ++output) node.add_output(fmt::format("{}:{}", node.name(), output));
  makers_[node.output(0)] = index;
  return *graph_.add_node() = std::move(node);
}

pb::TensorProto& GraphBuilder::declare(const std::string& name, int type, const Shape& shape) {
  pb::TensorProto& tensor = initialisers_[name];
  tensor.set_name(name);
  tensor.set_data_type(type);
  tensor.mutable_dims()->Assign(shape.begin(), shape.end());
  return tensor;
}

std::string GraphBuilder::reshaped(const std::string& x, const Shape& from, const Shape& to) {
  if (from == to) return x;
  Dims target;
  for (const int64_t extent : to) target.push_back(extent % batch_ == 0 ? -1 : extent);
  return add("Reshape", {x, integers(target)});
}

void GraphBuilder::describe(pb::ValueInfoProto& value, const std::string& name, const Shape& shape) const {
  value.set_name(name);
  pb::TypeProto::Tensor& type = *value.mutable_type()->mutable_tensor_type();
  type.set_elem_type(pb::TensorProto::FLOAT);
  for (const int64_t extent : onnx_shape(shape, shape.rank() > 3)) {
    pb::TensorShapeProto::Dimension& axis = *type.mutable_shape()->add_dim();
    extent == batch_ ? axis.set_dim_param("batch") : axis.set_dim_value(extent);
  }
}

}  // namespace traind::onnx
