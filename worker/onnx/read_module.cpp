#include <cmath>
#include <ranges>
#include <unordered_set>

#include "base/error.h"
#include "base/utf8.h"
#include "engine/ops/view.h"
#include "worker/onnx/notes.h"
#include "worker/onnx/operators/operators.h"

namespace traind::onnx {
namespace {

Shape declared_shape(const pb::ValueInfoProto& value) {
  Shape shape;
  for (const auto& extent : value.type().tensor_type().shape().dim()) {
    shape.push_back(std::max<int64_t>(extent.dim_value(), 0));
  }
  return shape;
}

Input input_of(const pb::ValueInfoProto& input) {
  const pb::TypeProto::Tensor& type = input.type().tensor_type();
  const std::optional<Element> element = element_of(type.elem_type());
  if (!element) refuse("the input {:?} is not a tensor of a supported type; export the model in float32", input.name());
  Input result{input.name(), *element, declared_shape(input)};
  for (const auto& extent : type.shape().dim()) result.axis_names.push_back(extent.dim_param());
  return result;
}

// The values whose elements depend on the samples or on chance.
std::unordered_set<std::string_view> find_varying(const pb::GraphProto& graph,
                                                  const std::vector<Operation>& operations) {
  std::unordered_set<std::string_view> varying;
  for (const pb::ValueInfoProto& input : graph.input()) varying.insert(input.name());
  for (const pb::TensorProto& tensor : graph.initializer()) varying.erase(tensor.name());
  for (const Operation& operation : operations) {
    bool varies = operation.type.starts_with("Random");
    for (size_t index = 0; index < operation.inputs.size(); ++index) {
      varies |= find_operator(operation.type)->reads(index) && varying.contains(operation.inputs[index]);
    }
    for (const std::string& output : operation.outputs) {
      if (varies && !output.empty()) varying.insert(output);
    }
  }
  return varying;
}

std::set<std::string> find_settings(const pb::GraphProto& graph, const std::vector<Operation>& operations) {
  const std::unordered_set<std::string_view> varying = find_varying(graph, operations);
  std::set<std::string> settings;
  for (const Operation& operation : operations | std::views::reverse) {
    const Operator& rule = *find_operator(operation.type);
    const bool feeds_one =
        std::ranges::any_of(operation.outputs, [&](const auto& name) { return settings.contains(name); });
    for (size_t index = 0; index < operation.inputs.size(); ++index) {
      const std::string& name = operation.inputs[index];
      const bool is_setting = std::ranges::count(rule.settings, index) > 0 ||
                              (std::ranges::count(rule.folded, index) > 0 && !varying.contains(name));
      if (!name.empty() && rule.reads(index) && (feeds_one || is_setting)) settings.insert(name);
    }
    for (const auto& [condition, holds] : operation.guards) settings.insert(condition);
  }
  return settings;
}

// Gives the operations what PyTorch's functions took, and ONNX has no attribute for.
void add_noted_attributes(const Notes& notes, std::vector<Operation>& operations) {
  for (Operation& operation : operations) {
    const auto add = [&](const std::string& attribute, const auto& noted) {
      const auto found = noted.find(operation.outputs[0]);
      if (found != noted.end()) operation.numbers[attribute] = Tensor::scalar(static_cast<double>(found->second));
    };
    add("padding_row", notes.padding_rows);
    add("label_smoothing", notes.label_smoothing);
  }
}

// How the operations use an initialiser.
struct Use {
  bool as_filter = false;
  bool as_layer_weight = false;
  bool as_table = false;
  bool as_exponent = false;
  bool as_statistic = false;
  bool otherwise = false;
};

std::unordered_map<std::string, Use> find_uses(const std::vector<Operation>& operations) {
  std::unordered_map<std::string, Use> uses;
  for (const Operation& operation : operations) {
    const std::string& type = operation.type;
    for (size_t index = 0; index < operation.inputs.size(); ++index) {
      if (!find_operator(type)->reads(index)) continue;
      Use& use = uses[operation.inputs[index]];
      use.as_filter |= index == 1 && type.starts_with("Conv");
      use.as_layer_weight |= index > 0 && (type.starts_with("Conv") || type == "Gemm");
      use.as_table |= index == 0 && type == "Gather";
      use.as_exponent |= index == 1 && type == "Pow";
      (index >= 3 && type == "BatchNormalization" ? use.as_statistic : use.otherwise) = true;
    }
  }
  return uses;
}

// Returns nothing for a constant. The dynamo exporter stores constants as initialisers too, but marks parameters.
std::optional<StateRole> role_of(const std::string& name, const Use& use, const ExportSignature& signature,
                                 const Notes& notes) {
  if (notes.constants.contains(name)) return std::nullopt;
  if (notes.buffers.contains(name)) return StateRole::kStatistic;
  if (notes.parameters.contains(name) && !use.as_statistic) return StateRole::kParameter;
  const bool is_unsigned = signature.targets.empty();
  if (use.as_statistic && (is_unsigned || signature.buffers.contains(name))) {
    if (!use.otherwise) return StateRole::kStatistic;
    refuse("{:?} is both a running statistic and a weight; export the model without merging equal tensors", name);
  }
  if (signature.buffers.contains(name)) return StateRole::kStatistic;
  const bool is_trained = is_unsigned ? !use.as_exponent : signature.parameters.contains(name) || use.as_layer_weight;
  return is_trained && use.otherwise ? std::optional(StateRole::kParameter) : std::nullopt;
}

bool is_finite(const std::vector<float>& values) {
  return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
}

using Uses = std::unordered_map<std::string, Use>;

void add_initialisers(const std::shared_ptr<const ModelFile>& file, const Notes& notes, const Uses& uses,
                      Module& module) {
  const pb::GraphProto& graph = file->proto().graph();
  const ExportSignature signature = signature_of(graph);
  std::unordered_set<std::string_view> named;
  for (const Operation& operation : module.operations) named.insert(operation.inputs.begin(), operation.inputs.end());
  for (const pb::TensorProto& tensor : graph.initializer()) {
    const std::string& name = tensor.name();
    if (notes.state_dict.contains(name) && !named.contains(name)) continue;
    const Shape shape = shape_of(tensor);
    const bool is_float = element_of(tensor.data_type()) == Element::kFloat && shape.count() > 0 && uses.contains(name);
    const bool is_setting = module.settings.contains(name);
    if (is_float && is_setting && notes.parameters.contains(name) && !notes.frozen.contains(name)) {
      refuse("the parameter {:?} cannot be trained, as it is rounded, or gives a bound or a size; make it a buffer",
             name);
    }
    if (!is_float || is_setting) {
      module.constants[name] = file->constant(tensor);
      continue;
    }
    const std::optional<StateRole> role = role_of(name, uses.at(name), signature, notes);
    // State must be finite, and a mask of attention is not.
    if (!role || (*role == StateRole::kStatistic && !uses.at(name).as_statistic && !is_finite(file->floats(tensor)))) {
      module.constants[name] = file->constant(tensor);
      continue;
    }
    if (valid_utf8(name) != name) refuse("the name of the tensor {:?} is not UTF-8", name);
    const bool is_filter = uses.at(name).as_filter && shape.rank() >= 3;
    module.weights[name] = {.name = name,
                            .shape = is_filter ? permuted(shape, channels_last(shape.rank())) : shape,
                            .role = *role,
                            .channels_last = is_filter,
                            .contents = [file, &tensor] { return file->floats(tensor); }};
  }
}

// A norm has a counter unless the state_dict is known, and lacks it.
void add_counters(const Notes& notes, Module& module) {
  for (const auto& [name, weight] : module.weights) {
    const std::string counter = counter_of(name);
    const bool is_lacked = notes.state_dict.contains(name) && !notes.state_dict.contains(counter);
    if (!name.ends_with(".running_mean") || is_lacked || module.constants.contains(counter)) continue;
    module.counters[name] = {counter, {}, StateRole::kCounter};
  }
}

void add_rest_of_state_dict(const std::shared_ptr<const ModelFile>& file, const Notes& notes, const Uses& uses,
                            Module& module) {
  std::multimap<std::string, std::string> aliases;
  for (const auto& [alias, name] : notes.tied) aliases.emplace(name, alias);
  for (const pb::TensorProto& tensor : file->proto().graph().initializer()) {
    const std::string& name = tensor.name();
    if (!notes.state_dict.contains(name)) continue;
    const auto counter = module.counters.find(module_of(name) + ".running_mean");
    const bool is_counter = counter != module.counters.end() && counter->second.name == name;
    if (is_counter) counter->second.contents = [file, &tensor] { return file->floats(tensor); };
    const auto carry = [&](const std::string& as) {
      module.carried.push_back({as, dtype_of(tensor), shape_of(tensor),
                                [file, &tensor] { return file->packed_bytes(tensor); }, uses.contains(name)});
    };
    const bool is_state = is_counter || module.weights.contains(name);
    if (!is_state) carry(name);
    for (auto [alias, end] = aliases.equal_range(name); alias != end; ++alias) {
      if (notes.state_dict.contains(alias->second) || module.weights.contains(alias->second)) {
        refuse("{:?} is both a tensor of its own and tied to {:?}", alias->second, name);
      }
      is_state ? void(module.tied.emplace(alias->second, name)) : carry(alias->second);
    }
  }
}

// As in PyTorch, a parameter that no gradient reaches is not decayed either.
void freeze_unreached(Module& module) {
  static const std::set<std::string_view> kWithoutGradient{"ArgMax", "ArgMin", "Equal", "Greater",    "GreaterOrEqual",
                                                           "IsInf",  "IsNaN",  "Less",  "LessOrEqual"};
  std::unordered_set<std::string_view> reached(module.outputs.begin(), module.outputs.end());
  if (module.has_loss()) reached = {kLossOutput};
  const auto passes = [&](const std::string& name) {
    return reached.contains(name) && !module.detached.contains(name);
  };
  for (const Operation& operation : module.operations | std::views::reverse) {
    if (kWithoutGradient.contains(operation.type) || std::ranges::none_of(operation.outputs, passes)) continue;
    for (size_t index = 0; index < operation.inputs.size(); ++index) {
      const bool is_read = find_operator(operation.type)->reads(index);
      const bool are_class_weights = index == 2 && operation.type.ends_with("Loss");
      if (is_read && !are_class_weights && !operation.inputs[index].empty()) reached.insert(operation.inputs[index]);
    }
  }
  for (const auto& [name, weight] : module.weights) {
    if (weight.role == StateRole::kParameter && !reached.contains(name)) module.frozen.insert(name);
  }
}

// A head that is tied to an embedding is not a module of its own.
std::string find_head(const Module& module, const Uses& uses) {
  for (const Operation& operation : module.operations | std::views::reverse) {
    for (const std::string& input : operation.inputs) {
      const auto weight = module.weights.find(input);
      if (weight == module.weights.end() || weight->second.shape.rank() < 2) continue;
      const bool is_head = operation.type != "ConvTranspose" && !(uses.contains(input) && uses.at(input).as_table);
      return is_head && input.ends_with(".weight") ? module_of(input) : "";
    }
  }
  return "";
}

}  // namespace

Module read_module(const std::shared_ptr<const ModelFile>& file) {
  const pb::GraphProto& graph = file->proto().graph();
  const std::optional<Notes> given = read_notes(file->proto());
  const Notes notes = given.value_or(Notes());
  Module module{.has_notes = given.has_value(), .frozen = notes.frozen, .detached = notes.detached};
  module.operations = read_operations(*file);
  add_noted_attributes(notes, module.operations);
  module.settings = find_settings(graph, module.operations);
  const Uses uses = find_uses(module.operations);
  add_initialisers(file, notes, uses, module);
  add_counters(notes, module);
  add_rest_of_state_dict(file, notes, uses, module);
  for (const pb::ValueInfoProto& input : graph.input()) {
    const std::string& name = input.name();
    if (module.weights.contains(name) || module.constants.contains(name) || notes.state_dict.contains(name)) continue;
    module.inputs.push_back(input_of(input));
  }
  for (const pb::ValueInfoProto& output : graph.output()) module.outputs.push_back(output.name());
  if (!module.outputs.empty() && module.main_output() < module.outputs.size()) {
    module.output_shape = declared_shape(graph.output(static_cast<int>(module.main_output())));
  }
  freeze_unreached(module);
  module.head = find_head(module, uses);
  return module;
}

}  // namespace traind::onnx
