#pragma once

#include <vector>

#include "engine/volumes/nifti.h"

namespace traind {

// The nearest whole numbers of voxels that fill the same box at the new spacing. Refuses a result over the limit.
Extent resampled_extent(const NiftiVolume& source, const Preprocessing& preprocessing);

// These refuse settings that are out of range, and settings for another number of channels.
void check_preprocessing(const Preprocessing& preprocessing);
void check_channels(const Preprocessing& preprocessing, int64_t channels);

// These write a .npy file of C,W,H,D, which keeps NIfTI's order, so that they hold only a few planes. An image is
// resampled and clipped, and its moments follow the array. It is standardised as it is read.
void write_image(NiftiVolume& source, const Extent& extent, const Preprocessing& preprocessing, File& to);
void write_labels(NiftiVolume& source, const Extent& extent, File& to);
// The most that either holds, its source included.
int64_t preprocessing_bytes(const Extent& source, const Extent& extent);

// Of one channel's finite values.
struct ChannelMoments {
  double mean = 0;
  double deviation = 1;
};
std::vector<ChannelMoments> read_moments(const File& image, int64_t channels);

}  // namespace traind
