#pragma once

// The only header that shows ONNX's protobuf messages. It is for this folder's sources and their tests.

#include <onnx/onnx_pb.h>

#include <filesystem>

#include "engine/data/roots.h"
#include "worker/onnx/module.h"

namespace traind::onnx {

namespace pb = ::onnx;

// An ONNX file in memory, but for its external data.
class ModelFile {
 public:
  // Refuses a file that is too large, or is no whole ONNX model. External data too must lie under `roots`.
  ModelFile(DataRoots roots, std::filesystem::path path);

  pb::ModelProto& proto() { return proto_; }
  const pb::ModelProto& proto() const { return proto_; }

  // These refuse a tensor whose data does not fit its shape.
  std::vector<float> floats(const pb::TensorProto& tensor) const;
  Tensor constant(const pb::TensorProto& tensor) const;
  // Little-endian, as raw_data has them. Empty for a tensor that keeps its elements in a typed field.
  std::string bytes(const pb::TensorProto& tensor) const;

 private:
  template <typename Number>
  std::vector<Number> elements(const pb::TensorProto& tensor) const;

  DataRoots roots_;
  std::filesystem::path path_;
  pb::ModelProto proto_;
};

inline bool is_standard(const std::string& domain) { return domain.empty() || domain == "ai.onnx"; }

// Its own, or else that of its first output.
inline std::string name_of(const pb::NodeProto& node) {
  return node.name().empty() && !node.output().empty() ? node.output(0) : node.name();
}

Shape shape_of(const pb::TensorProto& tensor);
// Makes raw_data the only place of the tensor's elements. Floats keep its type.
void set_bytes(pb::TensorProto& tensor, std::string bytes);
void set_floats(pb::TensorProto& tensor, std::span<const float> values);

// Removes the nodes that no output needs, and puts each after those that it reads. Refuses a cycle, and a value that
// nothing or several things make.
void sort_nodes(pb::GraphProto& graph);

// Undoes what PyTorch's exporters do to a module's parameters and to stochastic depth, as far as the file tells how.
// It changes no result, and returns a warning for each thing that is lost for good.
std::vector<std::string> restore_module(ModelFile& file);

// The tensors of the PyTorch module that a file from the dynamo exporter was made from. Empty for any other file.
struct Signature {
  std::set<std::string> parameters;
  // Those that are in its state_dict.
  std::set<std::string> buffers;
  // By the name that the exporter's notes give it.
  std::map<std::string, std::string> targets;
};
Signature signature_of(const pb::GraphProto& graph);

// Whether an exporter made the name up, for a tensor that it computed.
inline bool is_anonymous(const std::string& name) { return name.starts_with("onnx::") || name.starts_with("val_"); }

// The nodes must be sorted. Lists all unsupported operators in one refusal. The weights' contents keep `file` alive.
Module read_module(const std::shared_ptr<const ModelFile>& file);

}  // namespace traind::onnx
