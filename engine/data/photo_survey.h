#pragma once

// What a set's photos tell of how they must be read. Pixels are read only from photos with 16 bits or with alpha,
// and from a bounded number of those, taken from each class in turn. The results depend on the photos alone.

#include <optional>

#include "engine/data/photo_set.h"

namespace traind {

// The values that the photos of 16 bits use, but for far outliers. Empty if there are none.
std::optional<PixelRange> measure_range(const PhotoSet& photos);

// The first of these shades against which each photo's opaque part stands out; else the last. Refuses photos whose
// alpha would hide all of them.
uint8_t choose_background(const PhotoSet& photos, const std::optional<PixelRange>& range,
                          std::span<const uint8_t> shades);

// Whether an image would lose about half to a crop of this width over height.
bool is_far_from(int64_t width, int64_t height, double aspect);
// Whether a tenth of the photos would, or most of a class and at least 8.
bool is_far_from(const PhotoSet& photos, double aspect);

}  // namespace traind
