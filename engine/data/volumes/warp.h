#pragma once

// Rotation, scaling and elastic deformation of a patch, as one map from its voxels to places in its case.

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "engine/data/transform.h"
#include "engine/data/volumes/grid.h"

namespace traind {

// The share of all patches that get each of a rotation, a scaling and an elastic field, which are drawn independently.
// A set of volumes has few cases, which a network soon learns by heart.
inline double warp_probability(const Extent& patch) { return std::ranges::min(patch) > 1 ? 0.5 : 0.2; }

// Of an elastic field's spline, along an axis.
inline constexpr int64_t kMostIntervals = 4;

// For each of D, H and W: whether augmentation may mix the voxels along it.
using FreeAxes = std::array<bool, 3>;

// All but an axis of one voxel, and one that is much coarser or thinner than both others (nnU-Net's "dummy 2D").
FreeAxes free_axes(const Extent& patch, const Extent& volume, const Spacing& spacing);

// A patch's voxel p shows the case at `start + c + matrix * (p - c) + shift(p)`, where c is the patch's centre.
struct Warp {
  using Matrix = std::array<std::array<double, 3>, 3>;

  // Along the others, it changes nothing.
  FreeAxes is_free{true, true, true};
  Matrix matrix{{{1, 0, 0}, {0, 1, 0}, {0, 0, 1}}};
  // `shift` is a uniform cubic B-spline over the patch. An axis has 1 control point, or 3 more than it has intervals.
  Extent control_points{1, 1, 1};
  // [D,H,W,3], in the case's voxels. Empty for no shift.
  std::vector<float> controls;
};

bool may_warp(const PatchAugmentation& augmentation);

// Empty if the patch is to be cut as it lies. What is switched off draws no random numbers.
std::optional<Warp> choose_warp(const PatchAugmentation& augmentation, const Extent& patch, const FreeAxes& is_free,
                                const Spacing& spacing, Random& random);

}  // namespace traind
