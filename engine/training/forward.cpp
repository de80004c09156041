#include "engine/training/forward.h"

#include <fmt/format.h>

#include "base/error.h"
#include "engine/graph/boundary.h"
#include "engine/nn/dropout.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/view.h"
#include "engine/passes/narrow.h"

namespace traind {
namespace {

// A tensor that broadcasts `values` over the channels.
Value per_channel(Graph& graph, const std::vector<double>& values, int64_t channels) {
  if (values.size() != 1 && std::ssize(values) != channels) {
    refuse("the mean and std need 1 or {} values, not {}", channels, values.size());
  }
  Value result = constant(graph, values[0]);
  for (int64_t channel = 1; channel < std::ssize(values); ++channel) {
    const Value is_channel = equal(iota(graph, channels), constant(graph, static_cast<double>(channel)));
    result = select(is_channel, constant(graph, values[channel]), result);
  }
  return result;
}

Value read_image(Graph& graph, const StepConfig& config) {
  const Value samples = input(graph, fields::kImage, config.batch.image());
  if (is_float(samples.dtype())) return samples;
  const int64_t channels = config.batch.image().shape.back();
  const Value offset = per_channel(graph, config.mean, channels) * 255;
  const Value gain = (1.0 / 255) / per_channel(graph, config.std, channels);
  return (cast(samples, DType::kF32) - offset) * gain;
}

InputValues read_inputs(Graph& graph, const StepConfig& config) {
  graph.set_label("data");
  std::map<const Field*, Value> declared;
  for (const Field& field : config.batch.fields) {
    if (field.name == config.task->target) continue;
    declared[&field] = field.role == Role::kImage ? read_image(graph, config) : input(graph, field.name, field.type);
  }
  InputValues values;
  for (const ModelInput& one : config.model->signature->inputs) {
    const Field* field = field_for(one, config);
    values.push_back(field == nullptr ? InputValue() : InputValue{declared.at(field), field->role == Role::kImage});
  }
  return values;
}

// The subject of a graph's refusal, which names a node and may be due to the shape of any input.
std::string describe_inputs(const StepConfig& config) {
  std::vector<std::string> inputs;
  for (const ModelInput& one : config.model->signature->inputs) {
    const Field* field = field_for(one, config);
    if (field == nullptr) continue;
    const Shape& shape = field->type.shape;
    inputs.push_back(fmt::format("{:?} {}", one.name,
                                 to_string(field->role == Role::kImage ? permuted(shape, {0, 3, 1, 2}) : shape)));
  }
  return fmt::format("{}, with the input{} {}", config.model->name, inputs.size() == 1 ? "" : "s",
                     fmt::join(inputs, ", "));
}

Value forward_image(Network& network, const StepConfig& config, const ModelOptions& options) {
  const Model& model = *config.model;
  if (config.batch.image().shape.rank() != model.spatial_axes + 2) {
    refuse("{} takes {}, and the samples have {} spatial axes", model.name,
           model.spatial_axes == 3 ? "volumes" : "images", config.batch.image().shape.rank() - 2);
  }
  network.graph.set_label("data");
  return model.forward(Scope(network), read_image(network.graph, config), options);
}

Value forward_named(Network& network, const StepConfig& config, const ModelOptions& options) {
  const InputValues inputs = read_inputs(network.graph, config);
  return about(describe_inputs(config), [&] {
    return config.model->signature->logits(Scope(network), inputs, options.gives_logits ? options.num_classes : 0);
  });
}

}  // namespace

const Field* field_for(const ModelInput& input, const StepConfig& config) {
  const Signature& signature = *config.model->signature;
  if (const Field* own = config.batch.find(input_field(input.name))) return own;
  if (&input == signature.image()) return config.batch.find(fields::kImage);
  const bool takes_class = config.task->has_own_loss() && signature.image() != nullptr &&
                           signature.inputs.size() == 2 && input.dtype == DType::kI32 && input.shape.rank() == 1;
  return takes_class ? config.batch.find(fields::kLabel) : nullptr;
}

Value forward(Network& network, const StepConfig& config) {
  ModelOptions options = config.model->resolve(config.model_options);
  options.gives_logits = config.task->takes_logits;
  const Value outputs = narrow((config.model->signature ? forward_named : forward_image)(network, config, options));
  network.graph.set_label("loss");
  return outputs;
}

Values run_signature(Network& network, const StepConfig& config) {
  config.model->resolve(config.model_options);  // It refuses the options that a graph lacks.
  const InputValues inputs = read_inputs(network.graph, config);
  return about(describe_inputs(config), [&] { return config.model->signature->run(Scope(network), inputs); });
}

Value own_scores(Network& network, const StepConfig& config, const std::vector<std::string>& names) {
  const std::vector<std::string>& all = config.model->signature->outputs;
  const Values outputs = run_signature(network, config);
  const int64_t samples = config.batch.batch_size();
  network.graph.set_label("loss");
  Values columns;
  for (const std::string& name : names) {
    const Value own = outputs.at(std::ranges::find(all, name) - all.begin());
    const int64_t count = own.shape().count();
    if (count != 1 && (count != samples || own.shape()[0] != samples)) {
      refuse("the output {:?} of {} has the shape {} for {} samples; it must be a scalar, the mean over the batch",
             name, config.model->name, to_string(own.shape()), samples);
    }
    columns.push_back(broadcast(reshape(own, {count, 1}), {samples, 1}));
  }
  const Value scores = narrow(columns.size() == 1 ? columns.front() : concat(columns, 1));
  network.graph.set_label("loss");
  return scores;
}

Network evaluation_network(Graph& graph, const StepConfig& config, StateTable& state) {
  Network network{graph, state, Mode::kEvaluation, config.freezing};
  if (config.model->signature) {
    network.sample_keys = sample_keys(config.seed, constant(graph, -1), constant(graph, 0), config.batch.batch_size());
  }
  return network;
}

}  // namespace traind
