#pragma once

#include <memory>

#include "engine/data/volumes/volume_file.h"

namespace traind {

// An upright image as a volume of H x 1 x W, in which white is 1 and transparent pixels are white. Samples of 32 bits
// and more are taken as they are. It is converted to grey or RGB if `channels` is 1 or 3.
std::unique_ptr<VolumeFile> open_image_volume(const File& file, int64_t channels = 0);

}  // namespace traind
