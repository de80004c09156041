#pragma once

#include <variant>

#include "worker/onnx/export/model_writer.h"

namespace traind::onnx {

// An ONNX value that has the elements of one of the engine's tensors. A reshape is put off until a node needs it, so
// `shape` is the engine's shape of the value as it was made.
struct Held {
  std::string name;
  Shape shape;
  // Whether the value has the last axis of `shape` as its second, as ONNX's convolutions want it.
  bool is_channels_first = false;
};

struct Attribute {
  const char* name;
  std::variant<int64_t, float, std::string, Dims> value;
};

// Builds an ONNX graph of opset 17 on floats. Values go by their names. A node that repeats another is not added, and
// finish() drops what no output needs.
class GraphBuilder {
 public:
  using Inputs = std::vector<std::string>;
  using Attributes = std::vector<Attribute>;

  // In every shape, the extent that is a multiple of `batch` is the dynamic one.
  explicit GraphBuilder(int64_t batch) : batch_(batch) {}

  // The names of the nodes that follow start with this.
  void set_label(std::string label) { label_ = std::move(label); }

  // Images and volumes, which have over three axes, enter and leave with their channels first.
  Held input(const std::string& name, const Shape& shape);
  void output(const std::string& name, const Held& x, const Shape& shape);

  std::string weight(const std::string& name, const Shape& shape, ReadFloats read);
  std::string floats(const std::vector<float>& values, const Shape& shape);
  std::string integers(const Dims& values);
  // The extents as a tensor, which is computed from the input's if the first is the batch.
  std::string extents(const Shape& shape);

  std::string add(const char* type, const Inputs& inputs, const Attributes& attributes = {});
  std::vector<std::string> add(const char* type, const Inputs& inputs, const Attributes& attributes, size_t outputs);
  // Repeats the convolution or Gemm that made `x`, with a bias. Empty if no such node without a bias made it.
  std::optional<std::string> with_bias(const std::string& x, const std::string& bias);
  // A matrix that is a weight is transposed as it is written.
  std::string transposed(const std::string& x, const Dims& order);

  // The elements of `x` in the engine's `shape`, and then in the layout that is asked for.
  std::string view(const Held& x, const Shape& shape, bool channels_first);

  Export finish(const std::string& name, const std::map<std::string, std::string>& metadata) &&;

 private:
  const pb::NodeProto& insert(pb::NodeProto node, size_t outputs);
  pb::TensorProto& declare(const std::string& name, int type, const Shape& shape);
  std::string reshaped(const std::string& x, const Shape& from, const Shape& to);
  void describe(pb::ValueInfoProto& value, const std::string& name, const Shape& shape) const;

  const int64_t batch_;
  std::string label_;
  pb::GraphProto graph_;
  std::map<std::string, pb::TensorProto> initialisers_;
  std::map<std::string, ReadFloats> weights_;
  // The index of each node: by its bytes before it was named, and by its first output.
  std::unordered_map<std::string, int> twins_;
  std::unordered_map<std::string, int> makers_;
  // The names that the outputs' values get in the end.
  std::map<std::string, std::string> renamed_;
};

// The order of axes that puts the last one second.
Dims channels_first_order(int rank);

}  // namespace traind::onnx
