#pragma once

#include "engine/nn/freezing.h"
#include "engine/runtime/state.h"

namespace traind {

enum class Mode { kTraining, kEvaluation };

// A tensor that training changes.
struct Parameter {
  StateSpec spec;
  Value value;
  int layer = 0;              // The parameter's depth, for layer-wise learning rate decay.
  bool is_embedding = false;  // Weight decay never applies to embeddings, as in timm.
};

// LoRA's factors beside one weight, which acts as weight + scale * left right.
struct Adapter {
  Value left;
  Value right;
};

// One forward pass while it is being built. In evaluation it reads a tensor's moving average where `state` has one.
struct Network {
  Graph& graph;
  StateTable& state;
  Mode mode;
  Freezing freezing;
  Value sample_keys;  // For dropout in training: a random key for each sample.

  std::vector<std::string> tensors;   // The names of all declared tensors.
  std::vector<Parameter> parameters;  // The parameters that are not frozen.
  std::vector<Parameter> statistics;  // The running statistics that this pass updates, with their new values.
  int layers = 1;
  // For deep supervision: a segmenter's logits at lower resolutions, from the finest. Training learns them too.
  Values coarser_logits;

  // If this is set, the pass writes no running statistics, and lists here the state that each would be written to.
  std::optional<Values> unwritten_statistics;

  std::unordered_map<std::string, Adapter> adapters;  // Those declared so far, by their weight's name.
};

// A module's place in a network, named as in PyTorch: scope / "layer1" / 0 / "conv1" is "layer1.0.conv1".
class Scope {
 public:
  explicit Scope(Network& network) : network_(&network) {}

  Scope operator/(std::string_view child) const;
  Scope operator/(int child) const { return *this / std::to_string(child); }

  const std::string& path() const { return path_; }
  Network& network() const { return *network_; }
  bool is_training() const { return network_->mode == Mode::kTraining; }
  bool is_frozen() const { return frozen_ || network_->freezing.covers(path_); }

  // Returns this module's scope, frozen whatever the globs say.
  Scope frozen() const;

  // Starts the next layer of layer-wise learning rate decay, and returns this scope.
  Scope as_next_layer() const;

  // Declares a tensor of this module, whose path is put before the name. The nodes that follow get its label.
  Value declare(StateSpec spec) const { return add(std::move(spec), false); }
  Value declare_embedding(StateSpec spec) const { return add(std::move(spec), true); }

  // Overwrites one of this module's running statistics.
  void update_statistic(std::string_view name, Value statistic, Value value) const;
  // Adds to the count of the batches that a norm has tracked.
  void count_batches(Value counter, int batches) const;

 private:
  Value add(StateSpec spec, bool is_embedding) const;

  Network* network_;
  std::string path_;
  bool frozen_ = false;
};

}  // namespace traind
