#pragma once

#include "engine/runtime/state.h"

namespace traind {

enum class Mode { kTraining, kEvaluation };

struct Parameter {
  StateSpec spec;
  Value value;
};

// One forward pass while it is being built.
struct Network {
  Graph& graph;
  StateTable& state;
  Mode mode;
  std::vector<Parameter> parameters;
};

// A module's place in a network, named as in PyTorch: scope / "layer1" / 0 / "conv1" is "layer1.0.conv1".
class Scope {
 public:
  explicit Scope(Network& network) : network_(&network) {}

  Scope operator/(std::string_view child) const;
  Scope operator/(int child) const { return *this / std::to_string(child); }

  const std::string& path() const { return path_; }
  bool is_training() const { return network_->mode == Mode::kTraining; }

  // Declares a tensor of this module, whose path is put before the name. The nodes that follow get its label.
  Value declare(StateSpec spec) const;

 private:
  Network* network_;
  std::string path_;
};

}  // namespace traind
