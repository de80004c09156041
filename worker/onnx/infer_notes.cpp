// Which initialisers are trained, for a file that does not come from the Python client. The dynamo exporter says which
// are parameters. Other exporters do not, so their files are judged by the names and the uses of their tensors.

#include <fmt/format.h>

#include <ranges>
#include <regex>
#include <unordered_set>

#include "base/error.h"
#include "worker/onnx/notes.h"

namespace traind::onnx {
namespace {

constexpr size_t kNamesListed = 5;

std::string listed(const Names& names) {
  return fmt::format("{}{}", fmt::join(names | std::views::take(kNamesListed), ", "),
                     names.size() > kNamesListed ? fmt::format(" and {} more", names.size() - kNamesListed) : "");
}

bool leaf_has(const std::string& name, const std::regex& words) {
  return std::regex_search(name.substr(name.rfind('.') + 1), words);
}

bool is_named_as_weight(const std::string& name) {
  static const std::regex kWords("weight|bias|gamma|beta|embed|token|lambda|temperature|original");
  return leaf_has(name, kWords);
}

bool is_named_as_normalisation(const std::string& name) {
  static const std::regex kWords("mean|std|var|offset|shift|scale|sigma|min|max");
  return leaf_has(name, kWords);
}

bool is_batch_norm(const pb::NodeProto& node) {
  return node.op_type() == "BatchNormalization" && node.input_size() == 5;
}

bool is_marked_training(const pb::NodeProto& norm) {
  const auto mode = std::ranges::find(norm.attribute(), "training_mode", &pb::AttributeProto::name);
  return mode != norm.attribute().end() ? mode->i() == 1 : norm.output_size() > 1;
}

// PyTorch leaves dropout out of a graph for inference. In any other graph, a Dropout's mode must say that it is on.
bool has_dropout(const ModelFile& file) {
  const pb::GraphProto& graph = file.proto().graph();
  std::unordered_map<std::string, const pb::TensorProto*> constants;
  for (const pb::TensorProto& tensor : graph.initializer()) constants[tensor.name()] = &tensor;
  for (const pb::NodeProto& node : graph.node()) {
    if (node.op_type() == "Bernoulli") return true;
    if (node.op_type() == "Constant" && node.attribute_size() == 1 && node.attribute(0).has_t()) {
      constants[node.output(0)] = &node.attribute(0).t();
    }
    if (node.op_type() != "Dropout" || node.input_size() != 3) continue;
    const auto mode = constants.find(node.input(2));
    if (mode == constants.end() ? is_from_pytorch(file.proto()) : file.constant(*mode->second).uniform() == 1.0)
      return true;
  }
  return false;
}

// A graph in which nothing is in training mode was exported for inference, and its norms are trained all the same.
void freeze_norms_in_eval_mode(const ModelFile& file, const ExportSignature& signature, Notes& notes) {
  const pb::GraphProto& graph = file.proto().graph();
  const auto trains = [&](const pb::NodeProto& node) {
    return is_batch_norm(node) && (is_marked_training(node) || signature.mutated.contains(node.input(3)));
  };
  if (std::ranges::none_of(graph.node(), trains) && !has_dropout(file)) return;
  for (const pb::NodeProto& node : graph.node()) {
    if (is_batch_norm(node) && !trains(node)) notes.frozen.insert({node.input(3), node.input(4)});
  }
}

Notes from_signature(const pb::GraphProto& graph, const ExportSignature& signature) {
  for (const pb::NodeProto& node : graph.node()) {
    for (const std::string& input : node.input()) {
      if (!signature.mutated.contains(input) || is_batch_norm(node)) continue;
      refuse(
          "the model's forward pass changes its buffer {:?}, and only the running statistics of a batch norm can "
          "change like that; put its module in eval mode, or remove it",
          input);
    }
  }
  Notes notes{.state_dict = signature.parameters, .parameters = signature.parameters, .constants = signature.constants};
  notes.state_dict.insert(signature.buffers.begin(), signature.buffers.end());
  return notes;
}

class Guesser {
 public:
  explicit Guesser(const pb::ModelProto& model) : graph_(model.graph()), is_pytorch_(is_from_pytorch(model)) {
    for (const pb::TensorProto& tensor : graph_.initializer()) {
      if (is_pytorch_ && !is_anonymous(tensor.name())) notes_.state_dict.insert(tensor.name());
      if (element_of(tensor.data_type()) == Element::kFloat) undecided_.insert(tensor.name());
      fixed_[tensor.name()] = nullptr;
    }
  }

  Notes run(std::vector<std::string>& warnings) && {
    for (const pb::ValueInfoProto& input : graph_.input()) {
      if (!fixed_.contains(input.name())) unweighted_.insert(input.name());
    }
    for (const pb::NodeProto& node : graph_.node()) visit(node);
    is_pytorch_ ? settle_by_name() : settle_scalars();
    // A graph that only shifts and scales has nothing else that it could mean to train.
    if (undecided_.empty() && notes_.parameters.empty() && !is_pytorch_) return {};
    if (!doubtful_buffers_.empty()) {
      warnings.push_back(fmt::format(
          "the file does not say whether these are parameters, and they are not trained: {}; to train one, call it "
          "weight or bias, or export with dynamo=True",
          listed(doubtful_buffers_)));
    }
    if (!doubtful_parameters_.empty()) {
      warnings.push_back(fmt::format(
          "the file does not say whether these are buffers, and they are trained: {}; to keep one as it is, name it in "
          "model.freeze, or export with dynamo=True",
          listed(doubtful_parameters_)));
    }
    return std::move(notes_);
  }

 private:
  void visit(const pb::NodeProto& node) {
    const std::string& type = node.op_type();
    const auto is_fixed = [&](const std::string& name) { return name.empty() || fixed_.contains(name); };
    read_.insert(node.input().begin(), node.input().end());
    if (type == "Shape" || std::ranges::all_of(node.input(), is_fixed)) {
      for (const std::string& output : node.output()) fixed_[output] = type == "Shape" ? nullptr : &node;
      return;
    }
    if (is_batch_norm(node)) {
      for (const int input : {3, 4}) undecided_.erase(node.input(input));
      if (node.input(3).ends_with(".running_mean") && is_pytorch_) notes_.state_dict.insert(counter_of(node.input(3)));
    }
    const bool reads_input = std::ranges::all_of(
        node.input(), [&](const std::string& name) { return is_fixed(name) || unweighted_.contains(name); });
    const bool normalises = reads_input && (type == "Add" || type == "Sub" || type == "Mul" || type == "Div");
    bool applies_weights = false;
    for (int index = 0; index < node.input_size(); ++index) {
      const bool is_filter = is_pytorch_ && index == 1 && type.starts_with("Conv");
      if (!reads_input && !is_filter) continue;
      const Names sources = sources_of(node.input(index));
      const bool are_buffers = (normalises || (is_filter && std::ranges::none_of(sources, is_anonymous))) &&
                               std::ranges::none_of(sources, is_named_as_weight);
      applies_weights |= !are_buffers && !sources.empty();
      if (!are_buffers) continue;
      for (const std::string& name : sources) {
        take_for_buffer(name);
        if (is_pytorch_ && !is_anonymous(name) && !is_named_as_normalisation(name)) doubtful_buffers_.insert(name);
      }
    }
    if (reads_input && !applies_weights) unweighted_.insert(node.output().begin(), node.output().end());
  }

  // The undecided initialisers that a fixed value is computed from. Each node is followed only once.
  Names sources_of(const std::string& value) {
    Names sources;
    for (std::vector<std::string> pending{value}; !pending.empty();) {
      const std::string name = std::move(pending.back());
      pending.pop_back();
      if (undecided_.contains(name)) sources.insert(name);
      const auto found = fixed_.find(name);
      if (found == fixed_.end() || found->second == nullptr) continue;
      const pb::NodeProto& maker = *std::exchange(found->second, nullptr);
      pending.insert(pending.end(), maker.input().begin(), maker.input().end());
    }
    return sources;
  }

  void take_for_buffer(const std::string& name) {
    undecided_.erase(name);
    (is_anonymous(name) ? notes_.constants : notes_.buffers).insert(name);
  }

  // The TorchScript exporter's initialisers are its state_dict's tensors, under their own names.
  void settle_by_name() {
    for (const std::string& name : Names(undecided_)) {
      const std::string mean = module_of(name) + ".running_mean";
      const bool is_in_frozen_norm = undecided_.contains(mean) || notes_.buffers.contains(mean);
      const bool was_constant_node = is_anonymous(name) && name.find("Constant") != std::string::npos;
      if (is_in_frozen_norm || was_constant_node || name.ends_with("mask")) {
        take_for_buffer(name);
      } else if (!is_anonymous(name) && !is_named_as_weight(name) && read_.contains(name)) {
        doubtful_parameters_.insert(name);
      }
    }
    // An exponent among the doubtful parameters is trained, such as the power of a generalised mean.
    for (const pb::NodeProto& node : graph_.node()) {
      if (node.op_type() == "Pow" && node.input_size() == 2 && doubtful_parameters_.contains(node.input(1))) {
        notes_.parameters.insert(node.input(1));
      }
    }
  }

  // Other exporters make initialisers of the numbers in a formula.
  void settle_scalars() {
    for (const pb::TensorProto& tensor : graph_.initializer()) {
      const std::string& name = tensor.name();
      if (!undecided_.contains(name)) continue;
      if (tensor.dims().empty() && !is_named_as_weight(name)) {
        undecided_.erase(name);
        notes_.constants.insert(name);
      } else if (!read_.contains(name)) {
        notes_.state_dict.insert(name);
      }
    }
  }

  const pb::GraphProto& graph_;
  const bool is_pytorch_;
  Notes notes_;
  // The float initialisers that will be trained, unless a rule says otherwise.
  Names undecided_;
  Names doubtful_buffers_;
  Names doubtful_parameters_;
  std::unordered_set<std::string> read_;
  // The values that do not depend on the samples, with the nodes that make them.
  std::unordered_map<std::string, const pb::NodeProto*> fixed_;
  // The input, and what is made of it before any weight is applied.
  std::unordered_set<std::string> unweighted_;
};

}  // namespace

Notes infer_notes(const ModelFile& file, std::vector<std::string>& warnings) {
  const pb::ModelProto& model = file.proto();
  const ExportSignature signature = signature_of(model.graph());
  Notes notes = signature.targets.empty() ? Guesser(model).run(warnings) : from_signature(model.graph(), signature);
  freeze_norms_in_eval_mode(file, signature, notes);
  return notes;
}

}  // namespace traind::onnx
