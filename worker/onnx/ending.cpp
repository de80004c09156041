#include "worker/onnx/ending.h"

#include <algorithm>
#include <unordered_set>

namespace traind::onnx {
namespace {

const std::set<std::string_view> kRearranging{"Cast",    "CastLike", "Flatten",   "Identity",
                                              "Reshape", "Squeeze",  "Transpose", "Unsqueeze"};
// Probabilities stay probabilities through these, up to a factor, if all their other inputs are constants.
const std::set<std::string_view> kMixing{
    "Add",  "AveragePool", "Clip", "Concat",     "Div",       "Dropout", "Gather", "GlobalAveragePool",
    "Mean", "Mul",         "Pad",  "ReduceMean", "ReduceSum", "Resize",  "Slice",  "Sum"};

class Tracer {
 public:
  explicit Tracer(const Module& module) {
    for (const Input& input : module.inputs) computed_.insert(input.name);
    for (const auto& [name, weight] : module.weights) computed_.insert(name);
    for (const Operation& operation : module.operations) visit(operation);
  }

  Ending of(const std::string& value) const {
    const auto found = endings_.find(value);
    return found == endings_.end() ? Ending{} : found->second;
  }

 private:
  void visit(const Operation& operation) {
    const auto is_computed = [&](const std::string& name) { return computed_.contains(name); };
    if (operation.type == "Shape" || std::ranges::none_of(operation.inputs, is_computed)) return;
    computed_.insert(operation.outputs.begin(), operation.outputs.end());
    types_[operation.outputs[0]] = operation.type;
    if (const Ending ending = ending_of(operation); ending.kind != Ending::kNone)
      endings_[operation.outputs[0]] = ending;
  }

  bool is_made_by(const Operation& operation, size_t input, std::string_view type) const {
    const auto found = input < operation.inputs.size() ? types_.find(operation.inputs[input]) : types_.end();
    return found != types_.end() && found->second == type;
  }

  Ending ending_of(const Operation& operation) const {
    const std::string& type = operation.type;
    if (type == "Softmax") return {Ending::kSoftmax, &operation, true};
    if (type == "LogSoftmax") return {Ending::kLogSoftmax, &operation, true};
    if (type == "Sigmoid" || type == "HardSigmoid") return {Ending::kSigmoid, &operation, type == "Sigmoid"};
    if ((type == "Exp" && is_made_by(operation, 0, "LogSoftmax")) ||
        (type == "Div" && is_made_by(operation, 0, "Exp") && is_made_by(operation, 1, "ReduceSum"))) {
      return {Ending::kSoftmax, &operation, false};
    }
    if (kRearranging.contains(type)) return of(operation.inputs[0]);
    if (!kMixing.contains(type)) return {};
    Ending mixed;
    for (const std::string& input : operation.inputs) {
      if (!computed_.contains(input)) continue;
      const Ending ending = of(input);
      if (ending.kind == Ending::kNone || (mixed.kind != Ending::kNone && mixed.kind != ending.kind)) return {};
      mixed = {ending.kind, ending.activation, false};
    }
    return mixed;
  }

  std::unordered_set<std::string> computed_;
  std::unordered_map<std::string, std::string_view> types_;
  std::unordered_map<std::string, Ending> endings_;
};

}  // namespace

Ending find_ending(const Module& module) { return Tracer(module).of(module.outputs[module.main_output()]); }

}  // namespace traind::onnx
