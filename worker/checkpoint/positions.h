#pragma once

#include <span>
#include <vector>

#include "engine/tensor/type.h"

namespace traind {

// A ViT's position embeddings for another grid of patches, as timm's resample_abs_pos_embed gives them: bicubic, with
// antialiasing. `embeddings` has a row of `width` for the class token, and then one for each cell of `from`.
std::vector<float> resample_positions(std::span<const float> embeddings, int64_t width, const Shape& from,
                                      const Shape& to);

}  // namespace traind
