#pragma once

// A ViT's position embeddings for another grid of patches. They have a row for the class token, which stays as it is,
// and then one for each cell of the grid. The filter is PyTorch's bicubic one: timm uses it with `antialias`, and
// Transformers without.

#include <span>
#include <vector>

#include "engine/nn/scope.h"

namespace traind {

// In the graph, so that gradients reach the stored grid. `embeddings` is [1, 1 + cells, width].
Value resample_positions(const Scope& scope, Value embeddings, const Shape& from, const Shape& to, bool antialias);

// On the host, for weights that are being loaded.
std::vector<float> resample_positions(std::span<const float> embeddings, const Shape& from, const Shape& to,
                                      bool antialias);

}  // namespace traind
