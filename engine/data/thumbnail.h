#pragma once

#include <string>

#include "engine/data/dataset.h"

namespace traind {

// No thumbnail is larger.
inline constexpr int64_t kMostThumbnailBytes = 16 << 10;

// A JPEG of a sample's whole upright image, whose longer side is 128 pixels. To stay within `most_bytes` it lowers the
// quality, and then the size. Empty if it cannot, if the file is damaged, or if the set's images are not pixels.
std::string make_thumbnail(const Dataset& dataset, int64_t index, const Decoding& decoding, int64_t most_bytes);

// The most memory that making one takes.
int64_t thumbnail_making_bytes(const Dataset& dataset);

}  // namespace traind
