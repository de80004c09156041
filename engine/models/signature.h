#pragma once

// The named inputs and outputs of a user's graph that takes anything but one image, or that has its own loss.

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "engine/nn/scope.h"

namespace traind {

// The name of the output that the task "custom" minimises.
inline constexpr const char* kLossOutput = "loss";

struct ModelInput {
  std::string name;
  // kF32 for floats, kI32 for integers, and kU8 for booleans, which are 0 or 1.
  DType dtype = DType::kF32;
  // In the file's order of axes, with the samples first. An extent that the file leaves open is 0.
  Shape shape;
  // What the file calls each open extent, or nothing. Extents of one name must be equal.
  std::vector<std::string> axis_names;
};

// One input's batch, of its ModelInput's type.
struct InputValue {
  Value value;
  // Whether it lies as N,H,W,C, where the graph takes N,C,H,W.
  bool is_channels_last = false;
};

// One for each of Signature::inputs. A value may be unset.
using InputValues = std::vector<InputValue>;

struct Signature {
  std::vector<ModelInput> inputs;
  std::vector<std::string> outputs;

  // A value for each of `outputs`, as f32 in the file's order of axes. One that needs an unset input is unset.
  std::function<Values(const Scope& root, const InputValues& inputs)> run;
  // For the built-in tasks: the first output that is not the loss, as N,classes. As in Model::forward, a final softmax
  // or sigmoid is undone unless `classes` is 0, and one output gives two logits if `classes` is 2.
  std::function<Value(const Scope& root, const InputValues& inputs, int64_t classes)> logits;

  bool has_loss() const { return std::ranges::count(outputs, kLossOutput) > 0; }

  // The input that can take a photo: the only one of floats with four axes. Null if there is none.
  const ModelInput* image() const {
    const auto fits = [](const ModelInput& input) { return input.dtype == DType::kF32 && input.shape.rank() == 4; };
    return std::ranges::count_if(inputs, fits) == 1 ? &*std::ranges::find_if(inputs, fits) : nullptr;
  }
};

}  // namespace traind
