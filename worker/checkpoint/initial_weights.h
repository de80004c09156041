#pragma once

#include <set>

#include "engine/runtime/state.h"
#include "worker/checkpoint/head.h"
#include "worker/config/recipe.h"

namespace traind {

// The recipe's weights, matched with its model.
class InitialWeights {
 public:
  // Refuses a file that does not fit. Its head may be missing or made for other classes, of which those that keep their
  // name keep their row. A ViT's may be made for another size or pooling. `recipe` must outlive this.
  InitialWeights(const Recipe& recipe, const StateTable& table);

  // What starts afresh, or is resampled.
  const Warnings& warnings() const { return warnings_; }

  // Overwrites what the file has, a tensor at a time. Refuses values that are not finite.
  void load(State& state) const;

 private:
  // Each of these settles the tensors that it takes out of `unsettled_`.
  void match_backbone(const StateTable& table);
  void match_coarser_heads(const StateTable& table);
  void match_head(const StateTable& table);
  void match_final_norm(const StateTable& table);
  void match_positions(const StateTable& table);
  void match_carried();
  void match_rest(const StateTable& table);
  void pass_over(const std::string& module);
  // Takes the file's tensor `source` for the model's, or refuses it.
  void match_tensor(const StateSpec& spec, const std::string& source);

  const Recipe& recipe_;
  const WeightsFile& file_;
  // The names of the file's tensors and of the model's.
  std::set<std::string> unsettled_;
  // The file's name for each tensor that is taken whole.
  std::map<std::string, std::string> copied_;
  // Set if the head is new, or only partly the file's.
  std::optional<RowSources> head_rows_;
  // The patches that the file's position embeddings are for, and the model's. Set if they differ.
  std::optional<std::pair<Shape, Shape>> grids_;
  Warnings warnings_;
};

// Whether PyTorch's state_dict has the tensor.
bool is_in_model(const StateSpec& spec);

// A carried tensor as a checkpoint is to have it: as the job's weights have it, if they do, or else as its graph has.
CarriedTensor current_version(const CarriedTensor& tensor, const Recipe& recipe);

bool all_finite(std::span<const float> values);

}  // namespace traind
