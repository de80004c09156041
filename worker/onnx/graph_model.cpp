#include "worker/onnx/graph_model.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/error.h"
#include "engine/graph/boundary.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/view.h"
#include "worker/onnx/ending.h"
#include "worker/onnx/importer.h"

namespace traind::onnx {
namespace {

constexpr int64_t kTrialBatch = 2;

// Whether the graph takes one batch of images, volumes or rows, and leaves the loss to the job.
bool takes_samples(const Module& module) {
  if (module.inputs.size() != 1 || module.has_loss()) return false;
  const Input& input = module.inputs.front();
  return input.element == Element::kFloat && input.shape.rank() >= 2 && input.shape.rank() <= 5;
}

std::string describe(const Shape& declared) {
  std::vector<std::string> extents;
  for (const int64_t extent : declared) extents.push_back(extent > 0 ? std::to_string(extent) : "any");
  return fmt::format("[{}]", fmt::join(extents, ", "));
}

void check_fit(const Shape& given, const Shape& declared) {
  for (int axis = declared.rank() - 1; axis >= 0; --axis) {
    if (declared[axis] == 0 || declared[axis] == given[axis]) continue;
    const std::string remedy =
        axis == 1 ? "export a model that takes as many as the data has"
                  : fmt::format(
                        "set {1} to match, or export it with dynamic_axes={{\"INPUT\": {{{0}: \"{1}\"}}}} or, with "
                        "dynamo, dynamic_shapes=({{{0}: torch.export.Dim.DYNAMIC}},)",
                        axis, axis == 0 ? "batch" : "size");
    refuse("model.onnx was exported for inputs of {}, and the job's are {}; {}", describe(declared), to_string(given),
           remedy);
  }
}

// A graph that takes rows gets images flattened as PyTorch would.
Tensor as_input(Value samples, const Shape& declared) {
  const Tensor x = Tensor::stored_as(samples, channels_last(samples.shape().rank()));
  const Shape& shape = x.shape();
  const Tensor input = declared.rank() == 2   ? x.reshaped({shape[0], shape.count() / shape[0]})
                       : declared.rank() == 3 ? x.reshaped({shape[0], shape[1], shape[2] * shape[3]})
                                              : x;
  check_fit(input.shape(), declared);
  return input;
}

bool is_dense(const Shape& output) {
  return output.rank() > 2 && std::any_of(output.begin() + 2, output.end(), [](int64_t extent) { return extent != 1; });
}

Value as_outputs(Emitter& emit, const Tensor& y, const Shape& input) {
  const Shape& shape = y.shape();
  const bool has_samples = y.rank() > 0 && shape[0] == input[0];
  if (has_samples && !is_dense(shape)) return emit.value(y.reshaped({shape[0], shape.count() / shape[0]}), {0, 1});
  if (!has_samples || input.rank() < 4 || !std::equal(shape.begin() + 2, shape.end(), input.begin() + 2, input.end())) {
    refuse(
        "model.onnx gives {} for inputs of {}; it must give N,classes or, to label each pixel, N,classes and the "
        "input's own size",
        to_string(shape), to_string(input));
  }
  return emit.value(y, channels_last(y.rank()));
}

Value log_of(Value probability) {
  constexpr double kLeast = 1e-20;
  return log(relu(probability) + kLeast);
}

void check_softmax(Importer& importer, const Operation& softmax, int64_t classes) {
  const Call call(importer, softmax);
  const int axis = call.input(0).axis(call.integer("axis", -1));
  if (axis > 0 && call.input(0).shape()[axis] == classes && classes > 1) return;
  refuse("model.onnx ends in a Softmax (node {:?}) over axis {} of {}, and not over two or more classes; remove it",
         softmax.name, axis, to_string(call.input(0).shape()));
}

// `y` is the graph's output, without its final activation if that is direct. The loss has its own.
Value as_logits(Importer& importer, const Ending& ending, Value y, int64_t classes) {
  const bool is_binary = y.shape().back() == 1 && classes == 2;
  if (ending.kind == Ending::kSoftmax && ending.is_direct)
    check_softmax(importer, *ending.activation, y.shape().back());
  const bool has_probabilities = ending.kind != Ending::kNone && !ending.is_direct;
  if (!is_binary && !has_probabilities) return y;
  if (!is_binary) return ending.kind == Ending::kSigmoid ? log_of(y) - log_of(1.0 - y) : log_of(y);
  // A single output scores the second of two classes. A softmax over 0 and a logit is that logit's sigmoid.
  const Value first = has_probabilities ? log_of(1.0 - y) : broadcast(constant_like(y, 0), y.shape());
  return concat({first, has_probabilities ? log_of(y) : y}, y.shape().rank() - 1);
}

const Operation* skipped_for(const Ending& ending) { return ending.is_direct ? ending.activation : nullptr; }

// Returns the graph's output or, if `classes` is set, logits.
Value run(const Module& module, Ending ending, Network& network, Value samples, int64_t classes) {
  Importer importer(module, network);
  const Tensor input = as_input(samples, module.inputs.front().shape);
  if (classes == 0) ending = {};
  const Tensor output = importer.run({input}, skipped_for(ending)).front().as(Element::kFloat);
  return as_logits(importer, ending, as_outputs(importer.emitter(), output, input.shape()), classes);
}

// An input that is left out still has the extents that it shares with the others.
Tensors named_inputs(const Module& module, const InputValues& values) {
  Tensors inputs(values.size());
  std::map<std::string, int64_t> extents;
  int64_t batch = 0;
  for (size_t index = 0; index < values.size(); ++index) {
    const auto& [value, is_channels_last] = values[index];
    if (!value) continue;
    const Input& port = module.inputs[index];
    const int rank = value.shape().rank();
    inputs[index] =
        Tensor::stored_as(value, is_channels_last ? channels_last(rank) : natural_order(rank), port.element);
    const Shape& shape = inputs[index].shape();
    for (int axis = 0; axis < std::min(rank, port.shape.rank()); ++axis) extents[port.axis_names[axis]] = shape[axis];
    batch = shape[0];
  }
  extents[""] = 0;
  for (size_t index = 0; index < values.size(); ++index) {
    if (values[index].value) continue;
    const Input& port = module.inputs[index];
    Shape shape = port.shape;
    for (int axis = 0; axis < shape.rank(); ++axis) {
      if (shape[axis] == 0) shape[axis] = axis == 0 ? batch : extents[port.axis_names[axis]];
    }
    inputs[index] = Tensor::absent(port.element, shape);
  }
  return inputs;
}

Values named_outputs(const Module& module, Network& network, const InputValues& inputs) {
  Importer importer(module, network);
  Values values;
  for (const Tensor& output : importer.run(named_inputs(module, inputs))) {
    const Dims order = natural_order(output.rank());
    values.push_back(output.is_absent() ? Value() : importer.emitter().value(output.as(Element::kFloat), order));
  }
  return values;
}

Value named_logits(const Module& module, Ending ending, Network& network, const InputValues& values, int64_t classes) {
  const size_t index = module.main_output();
  if (index == module.outputs.size())
    refuse("model.onnx has no output but {:?}, so its task must be \"custom\"", kLossOutput);
  Importer importer(module, network);
  if (classes == 0) ending = {};
  const Tensors inputs = named_inputs(module, values);
  const Tensor y = importer.run(inputs, skipped_for(ending))[index].as(Element::kFloat);
  if (y.is_absent()) {
    std::vector<std::string> names;
    for (size_t at = 0; at < inputs.size(); ++at) {
      if (inputs[at].is_absent()) names.push_back(module.inputs[at].name);
    }
    refuse("the output {:?} of model.onnx needs an input that is left out: {:?}", module.outputs[index],
           fmt::join(names, ", "));
  }
  const int64_t batch = inputs.front().shape()[0];
  if (y.rank() == 0 || y.shape()[0] != batch || is_dense(y.shape())) {
    refuse(
        "the output {:?} of model.onnx is {} for {} samples; it must be N,classes, or else the graph needs an output "
        "named {:?}",
        module.outputs[index], to_string(y.shape()), batch, kLossOutput);
  }
  return as_logits(importer, ending, importer.emitter().value(y.reshaped({batch, y.shape().count() / batch}), {0, 1}),
                   classes);
}

// The shape of the logits for one batch.
Shape try_out(const Module& module, const Model& model, const std::vector<int64_t>& extents) {
  const Shape& declared = module.inputs.front().shape;
  Shape shape{model.fixed.batch > 0 ? model.fixed.batch : kTrialBatch};
  for (int axis = 0; axis < model.spatial_axes; ++axis) {
    const int place = declared.rank() - model.spatial_axes + axis;
    const int64_t open = extents.empty() ? model.default_size : extents[std::min<size_t>(axis, extents.size() - 1)];
    shape.push_back(place < 2 ? 1 : (declared[place] > 0 ? declared[place] : open));
  }
  shape.push_back(declared[1] > 0 ? declared[1] : 3);
  Graph graph;
  StateTable state;
  Network network{graph, state, Mode::kEvaluation};
  return run(module, {}, network, input(graph, "samples", {DType::kF32, shape}), 0).shape();
}

FixedSizes fixed_by(const Shape& input) {
  FixedSizes fixed{.batch = input[0], .channels = input[1]};
  if (input.rank() == 3) fixed.extents.push_back(1);
  fixed.extents.insert(fixed.extents.end(), input.begin() + 2, input.end());
  if (std::ranges::count(fixed.extents, 0) > 0) fixed.extents.clear();
  return fixed;
}

bool is_scale_invariant(const Module& module) {
  const auto has = [&](std::string_view type) {
    return std::ranges::count(module.operations, type, &Operation::type) > 0;
  };
  return has("BatchNormalization") && !has("LayerNormalization");
}

// Returns the ending that the model's logits must undo.
Ending note_ending(const Module& module, Model& model) {
  const Ending ending =
      module.has_notes && module.main_output() < module.outputs.size() ? find_ending(module) : Ending{};
  if (ending.kind != Ending::kNone && model.fixed.classes != 1) {
    (ending.kind == Ending::kSigmoid ? model.imported.final_sigmoid : model.imported.final_softmax) =
        fmt::format("{} (node {:?})", ending.activation->type, ending.activation->name);
  }
  return ending.kind == Ending::kLogSoftmax ? Ending{} : ending;  // Its outputs serve as logits.
}

void add_signature(const UserGraph& graph, Model& model) {
  const Module& module = graph.module();
  if (module.inputs.empty()) refuse("the graph has no input");
  Signature& signature = model.signature.emplace();
  signature.outputs = module.outputs;
  int64_t batch = 0;
  for (const auto& [name, element, shape, axis_names] : module.inputs) {
    if (shape.rank() == 0)
      refuse("the input {:?} has no axes, and each input must have the samples as its first", name);
    if (batch > 0 && shape[0] > 0 && shape[0] != batch) {
      refuse(
          "the input {:?} is {}, and an earlier one has {} samples; each input must have the samples as its first "
          "axis, and the parameters must be exported with the graph",
          name, describe(shape), batch);
    }
    batch = std::max(batch, shape[0]);
    signature.inputs.push_back(
        {name, element == Element::kBoolean ? DType::kU8 : dtype_of(element), shape, axis_names});
  }
  if (const ModelInput* image = signature.image()) model.fixed = fixed_by(image->shape);
  model.default_size = signature.image() != nullptr ? 224 : 1;
  model.fixed.batch = batch;
  const Shape& declared = module.output_shape;
  model.fixed.classes = declared.rank() == 1 ? 1 : (declared.rank() == 0 || is_dense(declared) ? 0 : declared[1]);
  signature.run = [graph](const Scope& root, const InputValues& inputs) {
    return named_outputs(graph.module(), root.network(), inputs);
  };
  signature.logits = [graph, ending = note_ending(module, model)](const Scope& root, const InputValues& inputs,
                                                                  int64_t classes) {
    return named_logits(graph.module(), ending, root.network(), inputs, classes);
  };
}

void add_forward(const UserGraph& graph, const std::vector<int64_t>& extents, Model& model) {
  const Module& module = graph.module();
  const Shape& input = module.inputs.front().shape;
  model.default_size = input.rank() == 2 ? 1 : (input.rank() == 5 ? 64 : 224);
  model.spatial_axes = input.rank() == 5 ? 3 : 2;
  model.takes_rows = input.rank() < 4;
  model.fixed = fixed_by(input);
  const Shape& declared = module.output_shape;
  if (declared.rank() > 1 && declared[1] > 0 && (declared.rank() == 2 || std::ranges::count(declared, 0) <= 1)) {
    model.fixed.classes = declared[1];
    model.segments = is_dense(declared);
  } else {
    const Shape logits = try_out(module, model, extents);
    model.fixed.classes = logits.back();
    model.segments = logits.rank() > 2;
  }
  if (model.segments && model.takes_rows) {
    refuse("it gives {} for inputs of {}, and must give N,classes", describe(declared), describe(input));
  }
  model.forward = [graph, ending = note_ending(module, model)](const Scope& root, Value samples,
                                                               const ModelOptions& options) {
    return run(graph.module(), ending, root.network(), samples, options.gives_logits ? options.num_classes : 0);
  };
}

}  // namespace

Model model_of(const UserGraph& graph, const std::string& name, const std::vector<int64_t>& extents) {
  const Module& module = graph.module();
  Model model{
      .name = name,
      .head = module.head,
      .is_transformer = module.weights.contains("pos_embed") || module.weights.contains("cls_token"),
      .host_bytes = graph.host_bytes(),
      .imported = {.carried = module.carried, .tied = module.tied, .is_scale_invariant = is_scale_invariant(module)}};
  takes_samples(module) ? add_forward(graph, extents, model) : add_signature(graph, model);
  return model;
}

}  // namespace traind::onnx
