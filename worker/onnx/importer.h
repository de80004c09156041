#pragma once

#include "worker/onnx/emitter.h"
#include "worker/onnx/module.h"

namespace traind::onnx {

// One pass over a module, which adds it to a network. The inputs' shapes are known, so shape arithmetic folds away.
// Nodes that an idiom replaces are left for pruning.
class Importer {
 public:
  // `module` and `network` must outlive the importer.
  Importer(const Module& module, Network& network);

  // Returns the module's outputs. An error names the node. The node `skipped`, if any, just passes on its first input.
  // What needs the elements of an absent input is absent too.
  Tensors run(const Tensors& inputs, const Operation* skipped = nullptr);

  const Module& module() const { return module_; }
  Emitter& emitter() { return emitter_; }

  // A weight is declared when it is first read.
  const Tensor& value(const std::string& name);
  // The operation that made a value, looking through no-ops. Null for an input or an initialiser.
  const Operation* producer(const std::string& name) const;

  // Whether a batch norm takes its statistics from the batch, and updates the running ones.
  bool trains(const Operation& norm) const;
  // Updates a running statistic of a norm that trains(). Later norms that share the statistic continue from `updated`.
  void update_statistic(const std::string& name, Value updated);

  // The host memory of the constants so far.
  int64_t constant_bytes() const { return constant_bytes_; }

 private:
  struct Known {
    Tensor tensor;
    const Operation* producer = nullptr;
  };
  struct Tracked {
    int norms = 0;
    int updates = 0;
    Value state;
  };

  bool is_chosen(const Operation& operation);
  bool lacks_inputs(const Operation& operation);
  void lower(const Operation& operation);
  Tensor declare(const StateSpec& spec);
  Scope scope_of(const std::string& weight) const;

  const Module& module_;
  Scope root_;
  Emitter emitter_;
  std::unordered_map<std::string, Known> values_;
  // The batch norms' weights and statistics, and whether the file marks any batch norm as training.
  std::set<std::string> norm_weights_;
  std::unordered_map<std::string, Tracked> statistics_;
  bool marks_training_ = false;
  // The numbered module, such as "blocks.3", that the latest weight was in.
  std::string block_;
  int64_t constant_bytes_ = 0;
};

// One operation, as its operator's rule sees it. Accessors refuse a missing input or attribute that has no default.
class Call {
 public:
  Call(Importer& importer, const Operation& operation) : importer_(&importer), operation_(&operation) {}

  Importer& importer() const { return *importer_; }
  Emitter& emit() const { return importer_->emitter(); }
  const Operation& operation() const { return *operation_; }

  bool has(size_t input) const { return input < operation_->inputs.size() && !operation_->inputs[input].empty(); }
  const std::string& name_of(size_t input) const;
  const Tensor& input(size_t input) const { return importer_->value(name_of(input)); }
  Tensor input(size_t input, double otherwise) const {
    return has(input) ? this->input(input) : Tensor::scalar(otherwise);
  }
  Tensors inputs() const;
  // Whether the graph has that output, for something to read.
  bool gives(size_t output) const {
    return output < operation_->outputs.size() && !operation_->outputs[output].empty();
  }
  // The call that made an input, if it is of this type.
  std::optional<Call> source(size_t input, std::string_view type) const;

  bool has(std::string_view attribute) const { return operation_->numbers.contains(attribute); }
  const Tensor& attribute(std::string_view name) const;
  double number(std::string_view name, double otherwise) const { return has(name) ? attribute(name).at(0) : otherwise; }
  int64_t integer(std::string_view name) const;
  int64_t integer(std::string_view name, int64_t otherwise) const { return has(name) ? integer(name) : otherwise; }
  // Reads a list attribute, which must be as long as `otherwise`.
  Integers integers(std::string_view name, const Integers& otherwise) const;
  std::string text(std::string_view name, const std::string& otherwise) const;
  // A list that was an attribute in earlier opsets, and is an input in later ones. Empty if it is neither.
  Integers list(std::string_view attribute, size_t input) const;

 private:
  Importer* importer_;
  const Operation* operation_;
};

}  // namespace traind::onnx
