// With their default options, PyTorch's exporters prepare a graph for inference: they merge parameters that happen to
// be equal, as those of fresh norms are, store a linear layer's weight transposed under a made-up name, and drop a bias
// of zeros. Training such a graph as it stands would train another model.

#include <fmt/format.h>

#include <sstream>

#include "base/error.h"
#include "worker/onnx/model_file.h"

namespace traind::onnx {
namespace {

// ONNX 1.12's messages lack metadata_props, so it is among their unknown fields.
constexpr int kGraphNotes = 16;
constexpr int kNodeNotes = 9;

std::string note_of(const google::protobuf::UnknownFieldSet& fields, int number, std::string_view key) {
  for (int index = 0; index < fields.field_count(); ++index) {
    const google::protobuf::UnknownField& field = fields.field(index);
    pb::StringStringEntryProto entry;
    if (field.number() == number && field.type() == google::protobuf::UnknownField::TYPE_LENGTH_DELIMITED &&
        entry.ParseFromString(field.length_delimited()) && entry.key() == key) {
      return entry.value();
    }
  }
  return "";
}

// The PyTorch call that the dynamo exporter made the node from.
std::string call_of(const pb::NodeProto& node) {
  return note_of(node.unknown_fields(), kNodeNotes, "pkg.torch.onnx.fx_node");
}

// Where the dynamo exporter puts an argument of one of PyTorch's functions.
struct Origin {
  std::string_view type;
  int input;
  std::string_view function;
  size_t argument;  // Counting only tensors.
};

constexpr Origin kOrigins[] = {
    {"Conv", 1, "aten.conv", 1},
    {"Conv", 2, "aten.conv", 2},
    {"ConvTranspose", 2, "aten.conv", 2},
    {"Gemm", 1, "aten.linear", 1},
    {"Gemm", 2, "aten.linear", 2},
    {"MatMul", 1, "aten.linear", 1},
    {"Add", 1, "aten.linear", 2},
    {"LayerNormalization", 1, "aten.layer_norm", 1},
    {"LayerNormalization", 2, "aten.layer_norm", 2},
    {"InstanceNormalization", 1, "aten.instance_norm", 1},
    {"InstanceNormalization", 2, "aten.instance_norm", 2},
    {"BatchNormalization", 1, "_batch_norm", 1},
    {"BatchNormalization", 2, "_batch_norm", 2},
    {"BatchNormalization", 3, "_batch_norm", 3},
    {"BatchNormalization", 4, "_batch_norm", 4},
    {"Mul", 1, "aten.group_norm", 1},
    {"Add", 1, "aten.group_norm", 2},
    {"Mul", 1, "aten.mul.", 1},
    {"Add", 1, "aten.add.", 1},
    {"Expand", 0, "aten.expand", 0},
};

// "%y : [num_users=1] = call_function[...](args = (%x, [8], %p_ln_weight), kwargs = {})" gives "x" and "p_ln_weight".
std::vector<std::string> tensor_arguments(const std::string& call) {
  std::vector<std::string> names;
  for (size_t at = call.find("(args"); (at = call.find('%', at)) != std::string::npos;) {
    ++at;
    names.push_back(call.substr(at, call.find_first_of(",)]", at) - at));
  }
  return names;
}

class Restorer {
 public:
  Restorer(ModelFile& file, bool is_verbatim)
      : file_(file),
        graph_(*file.proto().mutable_graph()),
        signature_(is_verbatim ? Signature() : signature_of(graph_)),
        is_verbatim_(is_verbatim) {
    for (const pb::TensorProto& tensor : graph_.initializer()) tensors_[tensor.name()] = &tensor;
    for (pb::NodeProto& node : *graph_.mutable_node()) {
      for (const std::string& output : node.output()) makers_[output] = &node;
    }
  }

  Restored run() && {
    const int count = graph_.node_size();
    for (int index = 0; index < count; ++index) {
      pb::NodeProto& node = *graph_.mutable_node(index);
      if (node.input().empty() || node.output().empty()) continue;
      const std::string call = call_of(node);
      if (node.op_type() == "Identity" && call.find("aten.detach") != std::string::npos) {
        restored_.detached.insert(node.output(0));
      }
      if (node.op_type() == "Identity" && signature_.targets.empty() && !is_verbatim_) unmerge(node);
      if (node.op_type() == "Add") name_linear_weight(node);
      if (node.op_type().starts_with("Cast")) join_bernoulli(node);
      if (node.op_type() == "Dropout") switch_on(node);
      if (node.op_type() == "BatchNormalization" && node.input_size() == 5) share_statistics(node);
      if (!signature_.targets.empty()) follow_notes(node, call);
      node.mutable_unknown_fields()->DeleteByNumber(kNodeNotes);
    }
    sort_nodes(graph_);
    list_losses();
    return std::move(restored_);
  }

 private:
  pb::NodeProto* maker_of(const pb::NodeProto& node, int input, std::string_view type) const {
    const auto found = input < node.input_size() ? makers_.find(node.input(input)) : makers_.end();
    return found != makers_.end() && found->second->op_type() == type ? found->second : nullptr;
  }

  const pb::TensorProto* tensor_of(const pb::NodeProto& node, int input) const {
    const auto found = input < node.input_size() ? tensors_.find(node.input(input)) : tensors_.end();
    return found == tensors_.end() ? nullptr : found->second;
  }

  pb::TensorProto& add_tensor(const std::string& name, const pb::TensorProto& like) {
    pb::TensorProto& tensor = *graph_.add_initializer() = like;
    tensor.set_name(name);
    tensors_[name] = &tensor;
    return tensor;
  }

  std::string add_node(const std::string& type, const std::vector<std::string>& inputs) {
    pb::NodeProto& node = *graph_.add_node();
    node.set_op_type(type);
    node.mutable_input()->Assign(inputs.begin(), inputs.end());
    node.add_output(fmt::format("{}/{}_{}", inputs[0], type, graph_.node_size()));
    return node.output(0);
  }

  // The TorchScript exporter makes each merged parameter an Identity of the one that it kept.
  void unmerge(pb::NodeProto& identity) {
    const std::string name = identity.output(0);
    const pb::TensorProto* kept = tensor_of(identity, 0);
    if (kept == nullptr || !is_from_pytorch(file_.proto()) || name.starts_with("/")) return;
    identity.clear_output();
    add_tensor(name, *kept);
  }

  void restore_transposed(pb::NodeProto& product, const std::string& name) {
    const pb::TensorProto& folded = *tensor_of(product, 1);
    if (folded.dims_size() != 2) return;
    if (!tensors_.contains(name)) {
      const std::vector<float> values = file_.floats(folded);
      std::vector<float> transposed(values.size());
      for (size_t at = 0; at < values.size(); ++at) {
        transposed[at % folded.dims(1) * folded.dims(0) + at / folded.dims(1)] = values[at];
      }
      pb::TensorProto& weight = add_tensor(name, folded);
      weight.mutable_dims()->SwapElements(0, 1);
      set_floats(weight, transposed);
    }
    product.set_input(1, add_node("Transpose", {name}));
  }

  // In the TorchScript exporter's files, only the bias tells whose weight it is.
  void name_linear_weight(const pb::NodeProto& sum) {
    pb::NodeProto* product = maker_of(sum, 1, "MatMul");
    if (product == nullptr || tensor_of(*product, 1) == nullptr || !is_anonymous(product->input(1))) return;
    if (sum.input(0).ends_with(".bias")) restore_transposed(*product, module_of(sum.input(0)) + ".weight");
  }

  // Both exporters write attention's dropout with a ratio and no mode, which ONNX reads as off.
  void switch_on(pb::NodeProto& dropout) {
    if (dropout.input_size() != 2 || dropout.input(1).empty()) return;
    dropout.add_input(add_node("Equal", {dropout.input(1), dropout.input(1)}));
  }

  // A norm that is called twice reads its statistics the second time as the first call has left them.
  void share_statistics(pb::NodeProto& norm) {
    for (const int input : {3, 4}) {
      while (tensor_of(norm, input) == nullptr) {
        const pb::NodeProto* copy = maker_of(norm, input, "Identity");
        const pb::NodeProto* first = maker_of(norm, input, "BatchNormalization");
        if (copy != nullptr && copy->input_size() == 1) {
          norm.set_input(input, copy->input(0));
        } else if (first != nullptr && first->input_size() == 5 && first->output(0) != norm.input(input)) {
          norm.set_input(input, first->input(input));
        } else {
          break;
        }
      }
    }
  }

  void follow_notes(pb::NodeProto& node, const std::string& call) {
    const std::vector<std::string> arguments = tensor_arguments(call);
    for (const std::string& argument : arguments) {
      const auto target = signature_.targets.find(argument);
      if (target == signature_.targets.end()) continue;
      called_.insert(target->second);
      if (node.op_type() == "InstanceNormalization" && target->second.ends_with("running_mean")) {
        refuse("the instance norm {:?} has running statistics, which its export lacks; set track_running_stats=False",
               module_of(target->second));
      }
    }
    // A layer with a norm folded into it has the norm's notes, or none.
    has_rewritten_layers_ |= (node.op_type().starts_with("Conv") || node.op_type() == "Gemm") &&
                             (call.empty() || call.find("_batch_norm_legit") < call.find("(args"));
    for (const Origin& origin : kOrigins) {
      if (origin.type != node.op_type() || call.find(origin.function) == std::string::npos) continue;
      if (origin.argument >= arguments.size() || !signature_.targets.contains(arguments[origin.argument])) continue;
      restore_input(node, origin, signature_.targets.at(arguments[origin.argument]));
    }
  }

  void restore_input(pb::NodeProto& node, const Origin& origin, const std::string& name) {
    if (origin.input == 2 && node.input_size() == 2 && (origin.type == "Conv" || origin.type == "Gemm")) {
      return add_zero_bias(node, name);
    }
    const pb::TensorProto* present = tensor_of(node, origin.input);
    if (present == nullptr || present->name() == name) return;
    if (origin.type == "MatMul") return restore_transposed(node, name);
    const bool is_flattened = origin.function == "aten.group_norm";
    if (!tensors_.contains(name)) {
      pb::TensorProto& tensor = add_tensor(name, *present);
      if (is_flattened && tensor.dims_size() > 1) tensor.mutable_dims()->Truncate(1);
    }
    node.set_input(origin.input,
                   is_flattened ? add_node("Reshape", {name, add_node("Shape", {present->name()})}) : name);
  }

  void add_zero_bias(pb::NodeProto& layer, const std::string& name) {
    const pb::TensorProto* weight = tensor_of(layer, 1);
    if (weight == nullptr || weight->dims_size() < 2) return;
    if (!tensors_.contains(name)) {
      pb::TensorProto bias;
      bias.set_data_type(weight->data_type());
      bias.add_dims(weight->dims(0));
      set_floats(add_tensor(name, bias), std::vector<float>(constant_count(shape_of(bias))));
    }
    layer.add_input(name);
  }

  // Both exporters write a Bernoulli draw as Cast(Less(RandomUniformLike(x), p)). As one node it has an expected value.
  void join_bernoulli(pb::NodeProto& cast) {
    const pb::NodeProto* less = maker_of(cast, 0, "Less");
    const pb::NodeProto* draw = less != nullptr ? maker_of(*less, 0, "RandomUniformLike") : nullptr;
    if (draw == nullptr || draw->input().empty() || less->input_size() != 2) return;
    for (const pb::AttributeProto& bound : draw->attribute()) {
      if ((bound.name() == "low" && bound.f() != 0) || (bound.name() == "high" && bound.f() != 1)) return;
    }
    // The exporter may have the probability take its type from the draw.
    const pb::NodeProto* typed = maker_of(*less, 1, "CastLike");
    const std::string chance = typed != nullptr && typed->input_size() == 2 ? typed->input(0) : less->input(1);
    cast.set_op_type("Bernoulli");
    cast.clear_attribute();
    cast.clear_input();
    cast.add_input(add_node("Expand", {chance, add_node("Shape", {draw->input(0)})}));
  }

  // A tensor that the module never uses is missing from the file too, and nothing is lost with it.
  void list_losses() {
    const bool has_computed_tensors = std::ranges::any_of(graph_.initializer(), is_anonymous, &pb::TensorProto::name);
    for (const std::string& name : signature_.buffers) {
      if (!name.ends_with(".running_mean") || tensors_.contains(name)) continue;
      if (has_rewritten_layers_ || signature_.mutated.contains(name)) restored_.lost_norms.push_back(module_of(name));
    }
    for (const std::string& name : signature_.parameters) {
      if (tensors_.contains(name)) continue;
      if (has_computed_tensors || called_.contains(name)) restored_.lost_parameters.push_back(name);
    }
  }

  ModelFile& file_;
  pb::GraphProto& graph_;
  const Signature signature_;
  const bool is_verbatim_;
  Restored restored_;
  // The module's tensors that the nodes' calls take.
  std::set<std::string> called_;
  bool has_rewritten_layers_ = false;
  // Protobuf's repeated messages stay where they are as more are added.
  std::unordered_map<std::string, const pb::TensorProto*> tensors_;
  std::unordered_map<std::string, pb::NodeProto*> makers_;
};

}  // namespace

// The exporter's signature has lines such as: b_bn_running_mean: BUFFER target='bn.running_mean' persistent=True
Signature signature_of(const pb::GraphProto& graph) {
  Signature signature;
  std::istringstream lines(
      note_of(graph.unknown_fields(), kGraphNotes, "pkg.torch.export.ExportedProgram.graph_signature"));
  for (std::string line; std::getline(lines, line);) {
    const size_t open = line.find('\'');
    const std::string target = line.substr(open + 1, line.rfind('\'') - open - 1);
    const auto is_of = [&](std::string_view kind) {
      return line.find(fmt::format(": {} target='", kind)) != std::string::npos;
    };
    if (is_of("PARAMETER") || is_of("BUFFER")) signature.targets[line.substr(0, line.find(':'))] = target;
    if (is_of("PARAMETER")) signature.parameters.insert(target);
    if (is_of("BUFFER")) (line.ends_with("persistent=True") ? signature.buffers : signature.constants).insert(target);
    if (is_of("CONSTANT_TENSOR")) signature.constants.insert(target);
    if (is_of("BUFFER_MUTATION")) signature.mutated.insert(target);
  }
  return signature;
}

// The exporter's metadata gives the result and the tensor different names. A node that takes both is ambiguous.
void separate_names(pb::GraphProto& graph) {
  std::set<std::string> tensors;
  for (const pb::TensorProto& tensor : graph.initializer()) tensors.insert(tensor.name());
  const Signature signature = signature_of(graph);
  if (signature.targets.empty()) return;
  std::set<std::string> shared;
  const auto renamed = [](const std::string& name) { return name + "/result"; };
  for (pb::NodeProto& node : *graph.mutable_node()) {
    for (std::string& input : *node.mutable_input()) {
      if (!shared.contains(input)) continue;
      const std::vector<std::string> arguments = tensor_arguments(call_of(node));
      if (std::ranges::count(arguments, input) == 0) continue;
      if (std::ranges::count(arguments, "b_" + input) + std::ranges::count(arguments, "p_" + input) > 0) {
        refuse("the graph has two values named {:?}; give the module's tensor another name", input);
      }
      input = renamed(input);
    }
    for (std::string& output : *node.mutable_output()) {
      if (tensors.contains(output)) output = renamed(*shared.insert(output).first);
    }
  }
  for (pb::ValueInfoProto& output : *graph.mutable_output()) {
    if (shared.contains(output.name())) output.set_name(renamed(output.name()));
  }
}

Restored restore_module(ModelFile& file, bool is_verbatim) { return Restorer(file, is_verbatim).run(); }

}  // namespace traind::onnx
