#pragma once

// An ONNX graph, checked and without protobuf.

#include <map>
#include <set>
#include <string>
#include <unordered_map>

#include "engine/models/model.h"
#include "worker/onnx/tensor.h"

namespace traind::onnx {

// Where a node inside an If runs: the condition's name, and its value in that branch.
using Guards = std::vector<std::pair<std::string, bool>>;

// One of the file's nodes. An input or output that is left out has an empty name.
struct Operation {
  std::string type;
  std::string name;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  // The node's attributes. Numbers, lists and tensors are all stored as constants.
  std::map<std::string, Tensor, std::less<>> numbers;
  std::map<std::string, std::string, std::less<>> texts;
  Guards guards;
};

struct Input {
  std::string name;
  Element element;
  // 0 for an extent that is dynamic.
  Shape shape;
  // What the file calls each dynamic extent, or nothing.
  std::vector<std::string> axis_names;
};

struct Module {
  bool has_loss() const { return std::ranges::count(outputs, kLossOutput) > 0; }
  // The index of the first output that is not the loss. It is past the last if there is none.
  size_t main_output() const { return outputs.front() == kLossOutput ? 1 : 0; }

  std::vector<Input> inputs;
  std::vector<std::string> outputs;
  // The shape that the file declares for the main output, with 0 for an extent that it leaves open.
  Shape output_shape;
  // The operations that the outputs need, in topological order. Those of an If's branches are among them.
  std::vector<Operation> operations;

  // The initialisers. `weights` has the parameters and statistics, whose contents are read from the file on demand, and
  // `constants` has the rest.
  std::unordered_map<std::string, StateSpec> weights;
  std::unordered_map<std::string, Tensor> constants;
  // The values that decide sizes or settings, and so must be constant.
  std::set<std::string> settings;

  // False for the graph of a job that was submitted before graphs had Notes. Such a job keeps its original behaviour.
  bool has_notes = false;
  // The weights that training leaves as they are, and the values through which no gradient passes.
  std::set<std::string> frozen;
  std::set<std::string> detached;
  // The rest of the state_dict. A norm's count of its batches is under the name of its running mean.
  std::unordered_map<std::string, StateSpec> counters;
  std::vector<CarriedTensor> carried;
  std::map<std::string, std::string> tied;

  // The module of the last weight that a matrix product or a convolution reads. Empty if it is not named "*.weight",
  // or is an embedding too.
  std::string head;
};

// "a.b.weight" gives "a.b", and "token" itself.
inline std::string module_of(const std::string& tensor) { return tensor.substr(0, tensor.rfind('.')); }

inline std::string counter_of(const std::string& running_mean) {
  return module_of(running_mean) + ".num_batches_tracked";
}

}  // namespace traind::onnx
