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

  // floats() and constant() refuse a tensor whose data does not fit its shape.
  std::vector<float> floats(const pb::TensorProto& tensor) const;
  Tensor constant(const pb::TensorProto& tensor) const;
  // The tensor's raw or external data, little-endian. Empty for a tensor that keeps its elements in a typed field.
  std::string bytes(const pb::TensorProto& tensor) const;
  // Like bytes(), but also packs the elements of a typed field.
  std::string packed_bytes(const pb::TensorProto& tensor) const;

 private:
  // Opens the tensor's external file, and returns it with the offset of the tensor's data.
  std::pair<File, int64_t> open_external(const pb::TensorProto& tensor) const;
  template <typename Number>
  std::vector<Number> elements(const pb::TensorProto& tensor) const;

  DataRoots roots_;
  std::filesystem::path path_;
  pb::ModelProto proto_;
};

inline bool is_standard(const std::string& domain) { return domain.empty() || domain == "ai.onnx"; }

// The node's name or, if it has none, the name of its first output.
inline std::string name_of(const pb::NodeProto& node) {
  return node.name().empty() && !node.output().empty() ? node.output(0) : node.name();
}

Shape shape_of(const pb::TensorProto& tensor);
// The tensor's type, as safetensors names it. Refuses a type that safetensors lacks.
std::string dtype_of(const pb::TensorProto& tensor);
// These setters store new elements in raw_data, and nowhere else. set_floats() converts to the tensor's
// type.
void set_bytes(pb::TensorProto& tensor, std::string bytes);
void set_floats(pb::TensorProto& tensor, std::span<const float> values);

// Calls `visit` for the graph, and then for each graph inside its nodes, such as the branches of an If.
void for_each_graph(pb::GraphProto& graph, const std::function<void(pb::GraphProto&)>& visit);
// The node's inputs, and what the graphs inside it read from outside.
std::vector<std::string> names_read(const pb::NodeProto& node);

// Removes the nodes that no output needs, and sorts the rest topologically. Refuses a cycle, and a value that has no
// producer or several.
void sort_nodes(pb::GraphProto& graph);

// Null if the model has none under that key.
const std::string* find_metadata(const pb::ModelProto& model, std::string_view key);
void set_metadata(pb::ModelProto& model, const std::string& key, const std::string& value);

inline bool is_from_pytorch(const pb::ModelProto& model) { return model.producer_name() == "pytorch"; }

inline bool has_loss(const pb::GraphProto& graph) {
  return std::ranges::count(graph.output(), kLossOutput, &pb::ValueInfoProto::name) > 0;
}

// The dynamo exporter can give a node's result the name of one of the module's tensors. This renames the result.
void separate_names(pb::GraphProto& graph);

struct Restored {
  // The results of detach().
  std::set<std::string> detached;
  // As in Notes.
  std::map<std::string, std::string> tied;
  std::map<std::string, int64_t> padding_rows;
  std::map<std::string, double> label_smoothing;
  // The module's tensors that the exporter folded into others, where the file names them.
  std::vector<std::string> lost_norms;
  std::vector<std::string> lost_parameters;
};

// Undoes what PyTorch's exporters do to a module's parameters, stochastic depth, attention's dropout, embeddings and
// losses, as far as the file tells how. With `is_verbatim`, the parameters are known to be as the module has them.
Restored restore_module(ModelFile& file, bool is_verbatim);

// The tensors of the PyTorch module that a file from the dynamo exporter was made from. Empty for any other file.
struct ExportSignature {
  std::set<std::string> parameters;
  // The buffers that are in the module's state_dict.
  std::set<std::string> buffers;
  // The module's other buffers, and its plain tensors.
  std::set<std::string> constants;
  // The buffers that the forward pass changes.
  std::set<std::string> mutated;
  // The name of each parameter and buffer, by the name that the exporter's metadata gives it.
  std::map<std::string, std::string> targets;
};
ExportSignature signature_of(const pb::GraphProto& graph);

// Whether an exporter made the name up, for a tensor that it computed.
bool is_anonymous(const std::string& name);

// The nodes must be sorted. Lists all unsupported operators in one refusal.
std::vector<Operation> read_operations(const ModelFile& file);
// Calls read_operations(). The weights' contents keep `file` alive.
Module read_module(const std::shared_ptr<const ModelFile>& file);

}  // namespace traind::onnx
