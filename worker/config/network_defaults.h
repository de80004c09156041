#pragma once

// What the weights of a job settle of its model: its name, a backbone, a U-Net's shape and a ViT's options.

#include "engine/models/model.h"
#include "worker/artifacts/weights_file.h"

namespace traind {

inline constexpr const char* kPositions = "pos_embed";

// Names the built-in model that the weights are for. Refuses weights that do not say, or that name another.
void inherit_name(v1::ModelSpec& model, const WeightsFile& weights);

// Fills in those of the model's options on which it depends what its weights compute.
void inherit_options(v1::ModelSpec& spec, const Model& model, const WeightsFile& weights);

// The rows and columns of patches that a ViT's weights have position embeddings for, if that can be told.
std::optional<Shape> stored_position_grid(const WeightsFile& weights, int64_t patch);

// For a model that can have a backbone. Fills in the network that its weights were trained as, or the backbone that a
// classifier's weights imply.
void inherit_network(v1::ModelSpec& model, const WeightsFile& weights);

// Whether the weights are only those of the model's backbone.
bool are_backbone_weights(const v1::ModelSpec& model, const WeightsFile& weights);

// Fills in the default backbone, if the model has one, and gives the model the normalisation of that backbone's
// weights. `weights` may be null.
void resolve_backbone(v1::ModelSpec& spec, Model& model, const WeightsFile* weights);

}  // namespace traind
