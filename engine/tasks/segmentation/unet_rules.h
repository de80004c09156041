#pragma once

// The rules by which a U-Net's shape follows from its data, after Isensee et al., "nnU-Net: a self-configuring method
// for deep learning-based biomedical image segmentation". An image has the axes H x 1 x W here.

#include <optional>
#include <vector>

#include "engine/data/volumes/dataset_fingerprint.h"

namespace traind {

struct TargetSpacing {
  Spacing spacing{};
  // The axis of thick slices, which gets the 10th percentile. The others get the median.
  std::optional<int> thick_axis;
};
TargetSpacing target_spacing(const DatasetFingerprint& data);

// Both are of the cases once they have been resampled. Without a spacing, they stay as they are.
Extent median_extent(const DatasetFingerprint& data, const std::optional<Spacing>& spacing);
double mean_voxels(const DatasetFingerprint& data, const std::optional<Spacing>& spacing);

// Whether images of this size may have been cut from larger ones, whose statistics are other than a tile's.
inline bool may_be_tile(const Extent& image) { return voxels_in(image) <= int64_t{512} * 512; }

// The patches to choose from, from the smallest to one that holds the `median` case. Each contains the one before it.
// Their sides are multiples of `multiples`, and can otherwise be halved down to between 4 and 7.
std::vector<Extent> patch_ladder(const Extent& median, const Extent& multiples = {1, 1, 1});

// A stride for each level. It halves the axes that are within twice the finest spacing, until the sides are under 8.
// With `levels`, there are that many.
std::vector<Extent> strides_for(const Extent& patch, const Spacing& spacing, std::optional<int> levels = std::nullopt);

// 3 along each axis from the level at which its spacing is within twice the finest, and 1 before.
std::vector<Extent> kernels_for(const Extent& patch, const Spacing& spacing, const std::vector<Extent>& strides);

}  // namespace traind
