#pragma once

#include "engine/nn/scope.h"

namespace traind {

struct ModelOptions {
  int64_t num_classes;
  bool zero_init_last = true;
};

// A built-in architecture, with timm's name, parameter names and initialisation.
struct Model {
  std::string name;
  int64_t default_size;
  std::string head;  // The module that depends on the number of classes.

  // Images N,H,W,C to logits N,classes.
  std::function<Value(const Scope& root, Value images, const ModelOptions& options)> forward;
};

const std::vector<Model>& built_in_models();

// Refuses an unknown name, and suggests the nearest.
const Model& find_model(std::string_view name);

}  // namespace traind
