// With their default options, PyTorch's exporters prepare a graph for inference: they merge parameters that happen to
// be equal, as those of fresh norms are, store a linear layer's weight transposed under a made-up name, and drop a bias
// of zeros. Training such a graph as it stands would train another model.

#include <fmt/format.h>

#include "base/error.h"
#include "base/text.h"
#include "worker/onnx/dynamo_metadata.h"

namespace traind::onnx {
namespace {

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
    {"Gemm", 1, "aten.addmm", 2},
    {"Gemm", 2, "aten.addmm", 0},
    {"Gather", 0, "aten.embedding.", 0},
    {"RMSNormalization", 1, "aten.rms_norm", 1},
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
    {"Mul", 0, "aten.mul.", 0},
    {"Mul", 1, "aten.mul.", 1},
    {"Add", 1, "aten.add.", 1},
    {"Expand", 0, "aten.expand", 0},
};

bool is_unreduced(const pb::NodeProto& loss) {
  return std::ranges::count(loss.attribute(), "none", &pb::AttributeProto::s) > 0;
}

class Restorer {
 public:
  Restorer(ModelFile& file, bool is_verbatim)
      : file_(file),
        graph_(*file.proto().mutable_graph()),
        signature_(is_verbatim ? ExportSignature() : signature_of(graph_)),
        is_verbatim_(is_verbatim) {
    for (const pb::TensorProto& tensor : graph_.initializer()) tensors_[tensor.name()] = &tensor;
    for (pb::NodeProto& node : *graph_.mutable_node()) {
      for (const std::string& output : node.output()) makers_[output] = &node;
      if (node.op_type() == "Div" && node.input_size() == 2) divided_.insert(node.input(0));
      const pb::TensorProto* table = node.op_type() == "Gather" ? tensor_of(node, 0) : nullptr;
      if (table != nullptr && table->dims_size() == 2 && !is_anonymous(table->name())) {
        tables_[{table->dims(0), table->dims(1)}].insert(table->name());
      }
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
      if (node.op_type() == "MatMul" && signature_.targets.empty() && !is_verbatim_) tie_to_table(node);
      if (node.op_type() == "Gather") note_embedding(node, call);
      if (node.op_type() == "SoftmaxCrossEntropyLoss") note_smoothing(node, call);
      if (node.op_type().ends_with("Loss")) has_unreduced_loss_ |= is_unreduced(node);
      if (node.op_type() == "Identity" && has_unreduced_loss_) restore_sum(node, call);
      if (node.op_type() == "Floor") join_floored_bernoulli(node);
      if (node.op_type() == "Add") name_linear_weight(node);
      if (node.op_type().starts_with("Cast")) join_bernoulli(node);
      if (node.op_type() == "Dropout") switch_on(node);
      if (node.op_type() == "BatchNormalization" && node.input_size() == 5) share_statistics(node);
      if (!signature_.targets.empty()) follow_notes(node, call);
      clear_metadata(node);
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

  std::vector<float> transposed(const pb::TensorProto& matrix) const {
    const std::vector<float> values = file_.floats(matrix);
    std::vector<float> result(values.size());
    for (size_t at = 0; at < values.size(); ++at) {
      result[at % matrix.dims(1) * matrix.dims(0) + at / matrix.dims(1)] = values[at];
    }
    return result;
  }

  void restore_transposed(pb::NodeProto& product, const std::string& name) {
    const pb::TensorProto& folded = *tensor_of(product, 1);
    if (folded.dims_size() != 2) return;
    if (!tensors_.contains(name)) {
      pb::TensorProto& weight = add_tensor(name, folded);
      weight.mutable_dims()->SwapElements(0, 1);
      set_floats(weight, transposed(folded));
    }
    product.set_input(1, add_node("Transpose", {name}));
  }

  // Constant folding leaves a language model's tied head as a transposed copy of its embeddings.
  void tie_to_table(pb::NodeProto& product) {
    const pb::TensorProto* head = tensor_of(product, 1);
    if (head == nullptr || head->dims_size() != 2 || !is_anonymous(head->name())) return;
    const auto alike = tables_.find({head->dims(1), head->dims(0)});
    if (alike == tables_.end()) return;
    const std::vector<float> values = transposed(*head);
    for (const std::string& table : alike->second) {
      if (file_.floats(*tensors_.at(table)) == values) return restore_transposed(product, table);
    }
  }

  void note_embedding(const pb::NodeProto& gather, const std::string& call) {
    if (call.find("aten.embedding.") == std::string::npos) return;
    if (argument_of(call, 3, "scale_grad_by_freq") == "True") {
      refuse("the embedding {:?} has scale_grad_by_freq, which is not supported", caller_of(gather));
    }
    restored_.padding_rows[gather.output(0)] = parse_count(argument_of(call, 2, "padding_idx")).value_or(-1);
  }

  // The exporter drops label_smoothing without a warning.
  void note_smoothing(const pb::NodeProto& loss, const std::string& call) {
    if (call.find("aten.cross_entropy_loss") == std::string::npos) return;
    const double share = std::strtod(argument_of(call, 5, "label_smoothing").c_str(), nullptr);
    if (share > 0 && share <= 1) restored_.label_smoothing[loss.output(0)] = share;
  }

  // The exporter takes an unreduced loss for a scalar, and so leaves out a sum of it.
  void restore_sum(pb::NodeProto& identity, const std::string& call) {
    if (call.find("aten.sum.") == std::string::npos) return;
    identity.set_op_type("ReduceSum");
    pb::AttributeProto& keeps = *identity.add_attribute();
    keeps.set_name("keepdims");
    keeps.set_type(pb::AttributeProto::INT);
    keeps.set_i(call.find("], True") != std::string::npos ? 1 : 0);
    const std::vector<int64_t> axes = list_argument(call);
    if (axes.empty()) return;
    pb::NodeProto& constant = *graph_.add_node();
    constant.set_op_type("Constant");
    constant.add_output(identity.output(0) + "/axes");
    pb::AttributeProto& list = *constant.add_attribute();
    list.set_name("value_ints");
    list.set_type(pb::AttributeProto::INTS);
    list.mutable_ints()->Assign(axes.begin(), axes.end());
    identity.add_input(constant.output(0));
  }

  // A tied weight is in the file under one of its names. The module that uses it under another tells that one.
  void note_tie(const pb::NodeProto& node, const std::string& weight) {
    if (!weight.ends_with(".weight") || !tensors_.contains(weight)) return;
    const std::string alias = caller_of(node) + ".weight";
    if (alias != weight && signature_.parameters.contains(alias)) restored_.tied[alias] = weight;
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
      note_tie(node, target->second);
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
      return add_zero_bias(node, origin, name);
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

  void add_zero_bias(pb::NodeProto& layer, const Origin& origin, const std::string& name) {
    const pb::TensorProto* weight = tensor_of(layer, 1);
    if (weight == nullptr || weight->dims_size() < 2) return;
    if (!tensors_.contains(name)) {
      pb::TensorProto bias;
      bias.set_data_type(weight->data_type());
      bias.add_dims(weight->dims(origin.function == "aten.addmm" ? 1 : 0));
      set_floats(add_tensor(name, bias), std::vector<float>(constant_count(shape_of(bias))));
    }
    layer.add_input(name);
  }

  bool is_number(const pb::NodeProto& node, int input) const {
    const pb::NodeProto* typed = maker_of(node, input, "CastLike");
    if (typed == nullptr) typed = maker_of(node, input, "Cast");
    const pb::NodeProto& reader = typed != nullptr ? *typed : node;
    const int place = typed != nullptr ? 0 : input;
    return maker_of(reader, place, "Constant") != nullptr || tensor_of(reader, place) != nullptr;
  }

  const pb::NodeProto* unit_draw(const pb::NodeProto* node, int input) const {
    const pb::NodeProto* draw =
        node != nullptr && node->input_size() == 2 ? maker_of(*node, input, "RandomUniformLike") : nullptr;
    if (draw == nullptr || draw->input().empty()) return nullptr;
    for (const pb::AttributeProto& bound : draw->attribute()) {
      if ((bound.name() == "low" && bound.f() != 0) || (bound.name() == "high" && bound.f() != 1)) return nullptr;
    }
    return draw;
  }

  // Makes `last` a Bernoulli, whose probability is an input of `node`.
  void make_bernoulli(pb::NodeProto& last, const pb::NodeProto& draw, const pb::NodeProto& node, int input) {
    // The exporter may have the probability take its type from the draw.
    const pb::NodeProto* typed = maker_of(node, input, "CastLike");
    const std::string chance = typed != nullptr && typed->input_size() == 2 ? typed->input(0) : node.input(input);
    last.set_op_type("Bernoulli");
    last.clear_attribute();
    last.clear_input();
    last.add_input(add_node("Expand", {chance, add_node("Shape", {draw.input(0)})}));
  }

  // Both exporters write a Bernoulli draw as Cast(Less(RandomUniformLike(x), p)). As one node it has an expected value.
  // Stochastic depth then divides by p. A draw that a graph with its own loss does not divide is a mask, which stays.
  void join_bernoulli(pb::NodeProto& cast) {
    const pb::NodeProto* less = maker_of(cast, 0, "Less");
    const pb::NodeProto* draw = unit_draw(less, 0);
    if (draw != nullptr && (!has_loss_ || divided_.contains(cast.output(0)))) make_bernoulli(cast, *draw, *less, 1);
  }

  // Transformers' stochastic depth is floor(p + rand()).
  void join_floored_bernoulli(pb::NodeProto& floor) {
    const pb::NodeProto* sum = maker_of(floor, 0, "Add");
    for (const int side : {0, 1}) {
      const pb::NodeProto* draw = unit_draw(sum, side);
      if (draw != nullptr && is_number(*sum, 1 - side)) return make_bernoulli(floor, *draw, *sum, 1 - side);
    }
  }

  // A tensor that the module never uses is missing from the file too, and nothing is lost with it.
  void list_losses() {
    std::erase_if(restored_.tied,
                  [&](const auto& tie) { return tensors_.contains(tie.first) || called_.contains(tie.first); });
    const bool has_computed_tensors = std::ranges::any_of(graph_.initializer(), is_anonymous, &pb::TensorProto::name);
    for (const std::string& name : signature_.buffers) {
      if (!name.ends_with(".running_mean") || tensors_.contains(name)) continue;
      if (has_rewritten_layers_ || signature_.mutated.contains(name)) restored_.lost_norms.push_back(module_of(name));
    }
    for (const std::string& name : signature_.parameters) {
      if (tensors_.contains(name) || restored_.tied.contains(name)) continue;
      if (has_computed_tensors || called_.contains(name)) restored_.lost_parameters.push_back(name);
    }
  }

  ModelFile& file_;
  pb::GraphProto& graph_;
  const ExportSignature signature_;
  const bool is_verbatim_;
  const bool has_loss_ = has_loss(graph_);
  Restored restored_;
  // The module's tensors that the nodes' calls take.
  std::set<std::string> called_;
  // The values that a Div divides, and the matrices that a Gather reads, by their shapes.
  std::set<std::string> divided_;
  std::map<std::pair<int64_t, int64_t>, std::set<std::string>> tables_;
  bool has_unreduced_loss_ = false;
  bool has_rewritten_layers_ = false;
  // Protobuf's repeated messages stay where they are as more are added.
  std::unordered_map<std::string, const pb::TensorProto*> tensors_;
  std::unordered_map<std::string, pb::NodeProto*> makers_;
};

}  // namespace

Restored restore_module(ModelFile& file, bool is_verbatim) { return Restorer(file, is_verbatim).run(); }

}  // namespace traind::onnx
