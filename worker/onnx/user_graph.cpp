#include "worker/onnx/user_graph.h"

#include <fcntl.h>

#include <cmath>

#include "base/error.h"
#include "base/text.h"
#include "worker/onnx/checksums.h"
#include "worker/onnx/export/model_writer.h"
#include "worker/onnx/notes.h"

namespace traind::onnx {
namespace {

constexpr int64_t kOldestOpset = 13;
constexpr int64_t kNewestOpset = 29;  // A later one could change what an operator means.
constexpr int64_t kBytesPerOperation = 2 << 10;
constexpr int64_t kBytesPerAttribute = 1 << 10;
constexpr const char* kGraphFile = "graph.onnx";
constexpr const char* kDataFile = "graph.data";

template <typename Visit>
void for_each_tensor(pb::GraphProto& whole, Visit visit) {
  for_each_graph(whole, [&](pb::GraphProto& graph) {
    for (pb::TensorProto& tensor : *graph.mutable_initializer()) visit(tensor);
    for (pb::NodeProto& node : *graph.mutable_node()) {
      for (pb::AttributeProto& attribute : *node.mutable_attribute()) {
        if (attribute.has_t()) visit(*attribute.mutable_t());
      }
    }
  });
}

template <typename Messages, typename Unwanted>
void remove_from(Messages& messages, Unwanted unwanted) {
  messages.erase(std::remove_if(messages.begin(), messages.end(), unwanted), messages.end());
}

void remove_unread_initialisers(pb::GraphProto& graph, const Names& spared = {}) {
  Names read = spared;
  for (const pb::ValueInfoProto& output : graph.output()) read.insert(output.name());
  for (const pb::NodeProto& node : graph.node()) {
    for (std::string& name : names_read(node)) read.insert(std::move(name));
  }
  std::set<std::string> unread;
  for (const pb::TensorProto& tensor : graph.initializer()) {
    if (!read.contains(tensor.name())) unread.insert(tensor.name());
  }
  const auto is_unread = [&](const auto& named) { return unread.contains(named.name()); };
  remove_from(*graph.mutable_initializer(), is_unread);
  remove_from(*graph.mutable_input(), is_unread);
}

void check_opset(const pb::ModelProto& model) {
  const auto standard =
      std::ranges::find_if(model.opset_import(), [](const auto& set) { return is_standard(set.domain()); });
  const int64_t opset = standard == model.opset_import().end() ? 0 : standard->version();
  if (opset < kOldestOpset || opset > kNewestOpset) {
    refuse("it has opset {}, and traind reads {} to {}; export it with opset_version=18", opset, kOldestOpset,
           kNewestOpset);
  }
}

void check_weights(const Module& module) {
  for (const auto& [name, weight] : module.weights) {
    const std::vector<float> values = weight.contents();
    if (std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) continue;
    refuse("the tensor {:?} has values that are not finite", name);
  }
}

std::string describe_folding(const pb::ModelProto& model, const Module& module, Restored restored) {
  const bool is_signed = !signature_of(model.graph()).targets.empty();
  for (const auto& [name, weight] : module.weights) {
    if (is_signed || !is_from_pytorch(model) || weight.role != StateRole::kParameter || !is_anonymous(name)) continue;
    (name.starts_with("onnx::Conv") ? restored.lost_norms : restored.lost_parameters).push_back(name);
  }
  const std::string_view remedy =
      is_signed ? "optimize=False" : "training=torch.onnx.TrainingMode.TRAINING and do_constant_folding=False";
  if (!restored.lost_norms.empty()) {
    return fmt::format(
        "the model was exported with its batch norms folded into its convolutions, so it would train without them, and "
        "its weights would not load into the PyTorch module; export it with {}",
        remedy);
  }
  if (restored.lost_parameters.empty()) return "";
  return fmt::format("the exporter folded {} of the model's parameters, such as {}, which {}; export it with {}",
                     restored.lost_parameters.size(), std::ranges::min(restored.lost_parameters),
                     is_signed ? "would not be trained or saved" : "would not load into the PyTorch module", remedy);
}

void write_model(const pb::ModelProto& model, const std::filesystem::path& path) {
  if (model.ByteSizeLong() > INT32_MAX) {
    fail(ErrorCode::kFailedPrecondition, "the model takes {}, and one ONNX file holds 2 GiB; export it as safetensors",
         format_bytes(static_cast<int64_t>(model.ByteSizeLong())));
  }
  const std::string bytes = model.SerializeAsString();
  File file = File::open(path, O_WRONLY | O_CREAT | O_EXCL);
  file.write(std::as_bytes(std::span(bytes)));
  file.sync();
}

// Makes the node do what it does in validation.
void end_training(pb::NodeProto& node, const Module& module) {
  if (node.input().empty() || node.output().empty()) return;
  if (node.op_type() == "BatchNormalization" && node.input_size() == 5 && module.weights.contains(node.input(3))) {
    remove_from(*node.mutable_attribute(), [](const auto& attribute) { return attribute.name() == "training_mode"; });
    node.mutable_output()->DeleteSubrange(1, node.output_size() - 1);
  } else if (node.op_type() == "Dropout") {
    node.mutable_input()->DeleteSubrange(1, node.input_size() - 1);
  } else if (node.op_type() == "Bernoulli") {
    node.set_op_type("Identity");
    node.clear_attribute();
  }
}

}  // namespace

UserGraph UserGraph::open(const DataRoots& roots, const std::filesystem::path& path) {
  const auto file = std::make_shared<ModelFile>(roots, path);
  check_opset(file->proto());
  pb::GraphProto& graph = *file->proto().mutable_graph();
  const int outputs = graph.output_size();
  const int kept = has_loss(graph) ? outputs : 1;
  if (outputs == 0) refuse("the graph has no output");
  graph.clear_value_info();
  separate_names(graph);
  sort_nodes(graph);
  const std::optional<Notes> given = read_notes(file->proto());
  Restored restored = restore_module(*file, given.has_value());
  UserGraph result;
  for (int index = kept; index < outputs; ++index) {
    const auto& shape = graph.output(index).type().tensor_type().shape();
    if (shape.dim_size() > 1) result.other_outputs_.emplace(shape.dim(1).dim_value(), graph.output(index).name());
  }
  graph.mutable_output()->DeleteSubrange(kept, outputs - kept);
  sort_nodes(graph);

  Notes notes = given ? *given : infer_notes(*file, result.warnings_);
  notes.detached.merge(restored.detached);
  notes.padding_rows.merge(restored.padding_rows);
  notes.label_smoothing.merge(restored.label_smoothing);
  for (const auto& [alias, name] : restored.tied) {
    notes.state_dict.erase(alias);
    notes.tied[alias] = name;
  }
  write_notes(notes, file->proto());
  remove_unread_initialisers(graph, notes.state_dict);
  if (outputs > kept) {
    result.warnings_.push_back(
        fmt::format("the graph has {} outputs, and only the first, {:?}, is trained; weights that only the others use "
                    "stay as they are",
                    outputs, graph.output(0).name()));
  }
  result.file_ = file;
  result.module_ = std::make_shared<Module>(read_module(file));
  check_weights(*result.module_);
  if (!given) result.folding_ = describe_folding(file->proto(), *result.module_, restored);
  return result;
}

UserGraph UserGraph::open_kept(const std::filesystem::path& folder) {
  verify_checksums(folder);
  UserGraph result;
  result.file_ = std::make_shared<ModelFile>(DataRoots({folder}), folder / kGraphFile);
  result.module_ = std::make_shared<Module>(read_module(result.file_));
  return result;
}

std::string UserGraph::metadata(std::string_view key) const {
  const std::string* value = find_metadata(file_->proto(), key);
  return value != nullptr ? *value : "";
}

// The file's messages hold a constant once, and the module as doubles.
int64_t UserGraph::host_bytes() const {
  int64_t nodes = 0;
  int64_t numbers = 0;
  for (const auto& [name, constant] : module_->constants) numbers += constant.shape().count();
  for (const Operation& operation : module_->operations) {
    nodes += kBytesPerOperation + (std::ssize(operation.numbers) + std::ssize(operation.texts)) * kBytesPerAttribute;
    for (const auto& [name, attribute] : operation.numbers) numbers += attribute.shape().count();
  }
  int64_t largest_carried = 0;  // A carried tensor passes through memory at each checkpoint.
  for (const CarriedTensor& tensor : module_->carried)
    largest_carried = std::max(largest_carried, tensor.shape.count());
  return nodes + (numbers * 2 + largest_carried) * int64_t{sizeof(double)};
}

void UserGraph::keep(const std::filesystem::path& folder) && {
  std::filesystem::create_directories(folder);
  File data = File::open(folder / kDataFile, O_WRONLY | O_CREAT | O_EXCL);
  pb::ModelProto& model = file_->proto();
  Names outside;
  for (const auto& [name, weight] : module_->weights) outside.insert(name);
  for (const CarriedTensor& tensor : module_->carried) outside.insert(tensor.name);
  for_each_tensor(*model.mutable_graph(), [&](pb::TensorProto& tensor) {
    const bool goes_outside = outside.contains(tensor.name()) && !module_->constants.contains(tensor.name());
    const std::string bytes = goes_outside ? file_->packed_bytes(tensor) : file_->bytes(tensor);
    if (bytes.empty() && tensor.data_location() != pb::TensorProto::EXTERNAL) return;
    set_bytes(tensor, "");
    if (!goes_outside) return tensor.set_raw_data(bytes);
    tensor.clear_raw_data();
    tensor.set_data_location(pb::TensorProto::EXTERNAL);
    for (const auto& [key, value] :
         {std::pair<std::string, std::string>("location", kDataFile), {"offset", std::to_string(data.size())}}) {
      pb::StringStringEntryProto& entry = *tensor.add_external_data();
      entry.set_key(key);
      entry.set_value(value);
    }
    data.write(std::as_bytes(std::span(bytes)));
  });
  data.sync();
  write_model(model, folder / kGraphFile);
  write_checksums(folder);
  sync_folder(folder);
}

Export UserGraph::exported(const SafetensorsReader& trained, const Metadata& metadata) const {
  pb::ModelProto model = file_->proto();
  pb::GraphProto& graph = *model.mutable_graph();
  for_each_graph(graph, [&](pb::GraphProto& part) {
    for (pb::NodeProto& node : *part.mutable_node()) end_training(node, *module_);
  });
  sort_nodes(graph);
  remove_unread_initialisers(graph);
  std::map<std::string, ReadFloats> weights;
  for (const pb::TensorProto& tensor : graph.initializer()) {
    if (!module_->weights.contains(tensor.name())) continue;
    weights[tensor.name()] = std::bind_front(&SafetensorsReader::read, &trained, tensor.name(), shape_of(tensor));
  }
  for (const char* key : {"task", "classes", "preprocessing", "step", "metric", "validation", "trained_on"}) {
    remove_from(*model.mutable_metadata_props(), [&](const auto& entry) { return entry.key() == key; });
    if (metadata.contains(key)) set_metadata(model, key, metadata.at(key));
  }
  Export result = export_of(std::move(model), std::move(weights));
  result.bytes += host_bytes();
  return result;
}

}  // namespace traind::onnx
