#pragma once

// Model files: safetensors with timm's names and layouts, and metadata on how to use them.

#include "engine/checkpoint/safetensors.h"
#include "engine/runtime/state.h"
#include "traind/internal/manifest.pb.h"
#include "worker/spec/recipe.h"

namespace traind {

// Holds nothing that differs between two runs of one job.
Metadata model_metadata(const Recipe& recipe, const internal::Preprocessing& preprocessing);

// The keys of `data` that model.weights was trained with, as far as its metadata says.
v1::DataSpec trained_preprocessing(const v1::ModelSpec& model, const DataRoots& roots);

// The file that model.weights names, matched with the model.
class InitialWeights {
 public:
  // Refuses a file that does not fit, except that its head may be missing or made for other classes.
  InitialWeights(const Recipe& recipe, const StateTable& table, const DataRoots& roots);

  // Set if the head starts afresh.
  const std::optional<std::string>& warning() const { return warning_; }

  // Overwrites what the file has, a tensor at a time. Refuses values that are not finite.
  void load(State& state) const;

 private:
  void match(const Recipe& recipe, const StateTable& table);

  SafetensorsReader file_;
  std::vector<std::string> names_;
  std::optional<std::string> warning_;
};

bool all_finite(std::span<const float> values);

}  // namespace traind
