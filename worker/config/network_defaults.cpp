#include "worker/config/network_defaults.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace traind {

void inherit_name(v1::ModelSpec& model, const WeightsFile& weights) {
  const std::string name = built_in_name(weights);
  if (name.empty()) refuse("model.name or model.onnx is required, as {} names no built-in model", weights.name);
  if (std::ranges::count(built_in_models(), name, &Model::name) == 0) {
    refuse("model.weights: {} is for the architecture {:?}, which is not built in; export it to ONNX", weights.name,
           name);
  }
  model.set_name(name);
}

void inherit_options(v1::ModelSpec& spec, const Model& model, const WeightsFile& weights) {
  const v1::ModelSpec& trained = weights.network;
  if (model.features.has_layer_norms && !spec.has_layer_norm_eps() && trained.has_layer_norm_eps()) {
    spec.set_layer_norm_eps(trained.layer_norm_eps());
  }
  if (model.features.patch == 0) return;
  if (!spec.has_position_antialias() && trained.has_position_antialias()) {
    spec.set_position_antialias(trained.position_antialias());
  }
  if (!spec.has_global_pool() && weights.has("fc_norm.weight")) spec.set_global_pool("avg");
}

std::optional<Shape> stored_position_grid(const WeightsFile& weights, int64_t patch) {
  if (!weights.has(kPositions)) return std::nullopt;
  const Shape& stored = weights.reader.tensors().at(kPositions).shape;
  if (stored.rank() != 3 || stored[0] != 1 || stored[1] < 2) return std::nullopt;
  const int64_t cells = stored[1] - 1;
  const auto& grid = weights.network.position_grid();
  const auto& size = weights.preprocessing.input_size();
  for (const Shape& guess : {grid.size() == 2 ? Shape{grid[0], grid[1]} : Shape{0, 0},
                             size.size() == 3 ? Shape{size[1] / patch, size[2] / patch} : Shape{0, 0},
                             Shape::filled(2, std::llround(std::sqrt(cells)))}) {
    if (guess[0] > 0 && guess[0] * guess[1] == cells) return guess;
  }
  return std::nullopt;
}

bool are_backbone_weights(const v1::ModelSpec& model, const WeightsFile& weights) {
  return model.has_backbone() && !weights.has("head.weight");
}

void inherit_network(v1::ModelSpec& model, const WeightsFile& weights) {
  const v1::ModelSpec& trained = weights.network;
  if (model.filters().empty()) *model.mutable_filters() = trained.filters();
  if (model.pyramid().empty()) *model.mutable_pyramid() = trained.pyramid();
  if (!model.has_strides() && trained.has_strides()) *model.mutable_strides() = trained.strides();
  if (!model.has_kernels() && trained.has_kernels()) *model.mutable_kernels() = trained.kernels();
  if (!model.has_deep_supervision() && trained.has_deep_supervision()) {
    model.set_deep_supervision(trained.deep_supervision());
  }
  if (!model.has_norm() && trained.has_norm()) model.set_norm(trained.norm());
  if (model.has_backbone()) return;
  if (trained.has_backbone()) model.set_backbone(trained.backbone());
  const auto is_its_trunk = [&](const Model& one) { return one.trunk && one.name == weights.architecture; };
  if (std::ranges::any_of(built_in_models(), is_its_trunk)) model.set_backbone(weights.architecture);
}

void resolve_backbone(v1::ModelSpec& spec, Model& model, const WeightsFile* weights) {
  if (model.features.backbone.value_or("").empty()) return;
  if (!spec.has_backbone()) spec.set_backbone(*model.features.backbone);
  const Model& backbone = find_backbone(spec.backbone());
  model.mean = backbone.mean;
  model.std = backbone.std;
  if (weights == nullptr || weights->preprocessing.mean().empty() || weights->preprocessing.std().empty()) return;
  model.mean.assign(weights->preprocessing.mean().begin(), weights->preprocessing.mean().end());
  model.std.assign(weights->preprocessing.std().begin(), weights->preprocessing.std().end());
}

}  // namespace traind
