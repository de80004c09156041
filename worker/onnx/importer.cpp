#include "worker/onnx/importer.h"

#include <fmt/format.h>

#include "base/error.h"
#include "base/text.h"
#include "engine/ops/stop_gradient.h"
#include "worker/onnx/operators/operators.h"

namespace traind::onnx {
namespace {

constexpr int64_t kMostConstantBytes = int64_t{1} << 30;

// Whether the tensor is an embedding that timm exempts from weight decay.
bool is_embedding(const std::string& name) {
  constexpr std::array kNames{"pos_embed", "cls_token", "dist_token", "reg_token", "relative_position_bias_table"};
  return std::ranges::count(kNames, name.substr(name.rfind('.') + 1)) > 0;
}

// "blocks.3.attn.qkv.weight" gives "blocks.3". Empty if no part is a number.
std::string block_of(const std::string& name) {
  for (size_t begin = 0, end = 0; (end = name.find('.', begin)) != std::string::npos; begin = end + 1) {
    if (parse_count(name.substr(begin, end - begin))) return name.substr(0, end);
  }
  return "";
}

std::string describe_inputs(const Call& call) {
  std::vector<std::string> shapes;
  for (size_t index = 0; index < call.operation().inputs.size(); ++index) {
    if (call.has(index)) shapes.push_back(to_string(call.input(index).shape()));
  }
  return shapes.empty() ? "" : fmt::format(" of {}", fmt::join(shapes, ", "));
}

}  // namespace

Importer::Importer(const Module& module, Network& network) : module_(module), root_(network), emitter_(network) {
  const auto is_norm = [](const Operation& one) { return one.type == "BatchNormalization" && one.inputs.size() == 5; };
  for (const Operation& operation : module.operations) {
    if (!is_norm(operation)) continue;
    norm_weights_.insert(operation.inputs.begin() + 1, operation.inputs.end());
    marks_training_ |= is_marked_training(operation);
  }
  for (const Operation& operation : module.operations) {
    if (!is_norm(operation) || !trains(operation)) continue;
    for (const int input : {3, 4}) ++statistics_[operation.inputs[input]].norms;
  }
}

Tensors Importer::run(const Tensors& inputs, const Operation* skipped) {
  for (size_t index = 0; index < inputs.size(); ++index) values_[module_.inputs[index].name] = {inputs[index]};
  for (const Operation& operation : module_.operations) {
    if (!is_chosen(operation)) continue;
    try {
      if (lacks_inputs(operation)) {
        for (const std::string& output : operation.outputs) values_[output] = {Tensor::absent()};
      } else if (&operation == skipped) {
        values_[operation.outputs[0]] = {Call(*this, operation).input(0)};
      } else {
        lower(operation);
      }
    } catch (const Error& error) {
      fail(error.code(), "node {:?} ({}{}): {}", operation.name, operation.type, describe_inputs({*this, operation}),
           error.what());
    }
  }
  Tensors outputs;
  for (const std::string& name : module_.outputs) outputs.push_back(value(name));
  return outputs;
}

bool Importer::is_chosen(const Operation& operation) {
  for (const auto& [name, holds] : operation.guards) {
    const Tensor& condition = value(name);
    if (condition.is_absent()) return true;
    if (!condition.is_constant()) {
      refuse("the condition {:?} of an If depends on the data; compute both branches, and choose with torch.where",
             name);
    }
    if ((condition.at(0) != 0) != holds) return false;
  }
  return true;
}

// This declares the weights first. Their updates then follow the whole gradient, and do not cut it in two.
bool Importer::lacks_inputs(const Operation& operation) {
  if (std::ranges::any_of(operation.guards, [&](const auto& guard) { return value(guard.first).is_absent(); })) {
    return true;
  }
  bool lacks = false;
  for (const std::string& input : operation.inputs) lacks |= !input.empty() && value(input).is_absent();
  if (!lacks || operation.type != "Shape") return lacks;
  // An exporter may read the batch's size from any input, such as the labels.
  const Call call(*this, operation);
  return call.input(0).rank() == 0 || std::ranges::count(find_operator("Shape")->lower(call)[0].integers(), 0) > 0;
}

void Importer::lower(const Operation& operation) {
  const Call call(*this, operation);
  const std::optional<Tensor> idiom = recognise_idiom(call);
  Tensors results = idiom ? Tensors{*idiom} : find_operator(operation.type)->lower(call);
  for (size_t index = 0; index < std::min(results.size(), operation.outputs.size()); ++index) {
    constant_bytes_ += results[index].held() * int64_t{sizeof(double)};
    if (const Tensor& result = results[index]; module_.detached.contains(operation.outputs[index]) &&
                                               !result.is_constant() && result.element() == Element::kFloat) {
      const Value data = stop_gradient(result.data());
      results[index] = Tensor::computed(data, result.shape(), result.order(), result.element());
    }
    const bool passes_on = call.has(0) && results[index].is_same(call.input(0));
    values_[operation.outputs[index]] = {std::move(results[index]),
                                         passes_on ? producer(operation.inputs[0]) : &operation};
  }
  if (constant_bytes_ > kMostConstantBytes) {
    refuse("the graph's constants take over {}, which is the limit", format_bytes(kMostConstantBytes));
  }
}

const Tensor& Importer::value(const std::string& name) {
  if (const auto known = values_.find(name); known != values_.end()) return known->second.tensor;
  if (const auto constant = module_.constants.find(name); constant != module_.constants.end()) return constant->second;
  const auto weight = module_.weights.find(name);
  if (weight == module_.weights.end()) refuse("{:?} is an optional output that traind does not compute", name);
  return (values_[name] = {declare(weight->second)}).tensor;
}

const Operation* Importer::producer(const std::string& name) const {
  const auto known = values_.find(name);
  return known == values_.end() ? nullptr : known->second.producer;
}

Scope Importer::scope_of(const std::string& weight) const {
  const bool is_in_frozen_norm = root_.network().freezing.batch_norms && norm_weights_.contains(weight);
  return is_in_frozen_norm || module_.frozen.contains(weight) ? root_.frozen() : root_;
}

Tensor Importer::declare(const StateSpec& spec) {
  const std::string block = block_of(spec.name);
  const bool begins_layer = block.empty() ? module_of(spec.name) == module_.head : block != block_;
  if (begins_layer && !root_.network().tensors.empty()) root_.as_next_layer();
  if (begins_layer) block_ = block;

  const Scope scope = scope_of(spec.name);
  const Value data = is_embedding(spec.name) ? scope.declare_embedding(spec) : scope.declare(spec);
  if (const auto counter = module_.counters.find(spec.name); counter != module_.counters.end()) {
    const Value batches = scope.declare(counter->second);
    if (statistics_.contains(spec.name)) scope.count_batches(batches, statistics_[spec.name].norms);
  }
  root_.network().graph.set_label(module_of(spec.name));
  const int rank = spec.shape.rank();
  return Tensor::stored_as(data, spec.channels_last ? channels_last(rank) : natural_order(rank));
}

// PyTorch's dynamo exporter marks no norm as training, whatever the module's mode. So the marks count only if there are
// any. Such a file's norms in eval mode are among the frozen ones.
bool Importer::trains(const Operation& norm) const {
  const std::string& mean = norm.inputs[3];
  if (!root_.is_training() || (marks_training_ && !is_marked_training(norm))) return false;
  return module_.weights.contains(mean) && module_.weights.contains(norm.inputs[4]) &&
         !(scope_of(mean) / mean).is_frozen();
}

void Importer::update_statistic(const std::string& name, Value updated) {
  Tracked& tracked = statistics_.at(name);
  Tensor& current = values_.at(name).tensor;
  if (!tracked.state) tracked.state = current.data();
  current = Tensor::computed(updated, current.shape(), current.order());
  if (++tracked.updates == tracked.norms) root_.update_statistic(name, tracked.state, emitter_.value(current));
}

const std::string& Call::name_of(size_t input) const {
  if (!has(input)) refuse("input {} is missing", input);
  return operation_->inputs[input];
}

Tensors Call::inputs() const {
  Tensors all{input(0)};
  while (all.size() < operation_->inputs.size()) all.push_back(input(all.size()));
  return all;
}

std::optional<Call> Call::source(size_t input, std::string_view type) const {
  const Operation* producer = has(input) ? importer_->producer(name_of(input)) : nullptr;
  return producer != nullptr && producer->type == type ? std::optional(Call(*importer_, *producer)) : std::nullopt;
}

const Tensor& Call::attribute(std::string_view name) const {
  const auto found = operation_->numbers.find(name);
  if (found == operation_->numbers.end()) refuse("the attribute {} is missing", name);
  return found->second;
}

int64_t Call::integer(std::string_view name) const {
  const Integers all = attribute(name).integers();
  if (all.size() != 1) refuse("the attribute {} must be one number", name);
  return all[0];
}

Integers Call::integers(std::string_view name, const Integers& otherwise) const {
  Integers all = has(name) ? attribute(name).integers() : otherwise;
  if (all.size() != otherwise.size()) refuse("the attribute {} must be {} numbers", name, otherwise.size());
  return all;
}

std::string Call::text(std::string_view name, const std::string& otherwise) const {
  const auto found = operation_->texts.find(name);
  return found == operation_->texts.end() ? otherwise : found->second;
}

Integers Call::list(std::string_view attribute, size_t input) const {
  return has(attribute) ? this->attribute(attribute).integers()
         : has(input)   ? this->input(input).integers()
                        : Integers();
}

}  // namespace traind::onnx
