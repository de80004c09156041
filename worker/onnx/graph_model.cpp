#include "worker/onnx/graph_model.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "base/error.h"
#include "engine/graph/boundary.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/view.h"
#include "worker/onnx/ending.h"
#include "worker/onnx/importer.h"

namespace traind::onnx {
namespace {

constexpr int64_t kTrialBatch = 2;

const Input& only_input(const Module& module) {
  if (module.inputs.size() != 1) {
    std::vector<std::string> names(module.inputs.size());
    std::ranges::transform(module.inputs, names.begin(), &Input::name);
    refuse(
        "the graph has {} inputs ({:?}), and a job feeds one; export it with its parameters, and one tensor as its "
        "input",
        names.size(), fmt::join(names | std::views::take(5), ", "));
  }
  const Input& input = module.inputs.front();
  if (input.element != Element::kFloat || input.shape.rank() < 2 || input.shape.rank() > 5) {
    refuse("the input {:?} must be floats with the axes N,C or N,C,W or N,C,H,W or N,C,D,H,W", input.name);
  }
  return input;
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

// Returns the graph's output or, if `classes` is set, logits: a final activation is undone, as the loss has its own.
Value run(const Module& module, Ending ending, Network& network, Value samples, int64_t classes) {
  Importer importer(module, network);
  const Tensor input = as_input(samples, module.inputs.front().shape);
  if (classes == 0) ending = {};
  const Tensor output = importer.run({input}, ending.is_direct ? ending.activation : nullptr).front();
  const Value y = as_outputs(importer.emitter(), output, input.shape());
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

}  // namespace

Model model_of(const UserGraph& graph, const std::string& name, const std::vector<int64_t>& extents) {
  const Module& module = graph.module();
  const Shape& input = only_input(module).shape;
  Ending ending = module.has_notes ? find_ending(module) : Ending{};
  Model model{
      .name = name,
      .default_size = input.rank() == 2 ? 1 : (input.rank() == 5 ? 64 : 224),
      .head = module.head,
      .spatial_axes = input.rank() == 5 ? 3 : 2,
      .takes_rows = input.rank() < 4,
      .is_transformer = module.weights.contains("pos_embed") || module.weights.contains("cls_token"),
      .fixed = fixed_by(input),
      .host_bytes = graph.host_bytes(),
      .imported = {.carried = module.carried, .tied = module.tied, .is_scale_invariant = is_scale_invariant(module)}};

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
  if (ending.kind != Ending::kNone && model.fixed.classes > 1) {
    (ending.kind == Ending::kSigmoid ? model.imported.final_sigmoid : model.imported.final_softmax) =
        fmt::format("{} (node {:?})", ending.activation->type, ending.activation->name);
  }
  if (ending.kind == Ending::kLogSoftmax) ending = {};  // Its outputs serve as logits.
  model.forward = [graph, ending](const Scope& root, Value samples, const ModelOptions& options) {
    return run(graph.module(), ending, root.network(), samples, options.gives_logits ? options.num_classes : 0);
  };
  return model;
}

}  // namespace traind::onnx
