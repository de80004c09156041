#include "engine/data/volumes/warp.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace traind {
namespace {

// nnU-Net's threshold of anisotropy.
constexpr int64_t kAnisotropy = 3;
// A cubic B-spline is one-to-one while no control point moves further than this share of an interval.
constexpr double kMostShiftPerInterval = 0.4;

bool scales(const PatchAugmentation& augmentation) { return augmentation.scale != std::array{1.0, 1.0}; }

// A unit vector: any in a volume, and the fixed axis otherwise.
std::array<double, 3> choose_pivot(const FreeAxes& is_free, Random& random) {
  if (std::ranges::count(is_free, true) == 2) return {1.0 * !is_free[0], 1.0 * !is_free[1], 1.0 * !is_free[2]};
  const double height = random.uniform(-1, 1);
  const double azimuth = random.uniform(0, 2 * std::numbers::pi);
  const double radius = std::sqrt(1 - height * height);
  return {height, radius * std::cos(azimuth), radius * std::sin(azimuth)};
}

// Rodrigues' formula holds in millimetres, and the result is in voxels.
Warp::Matrix choose_rotation(double most_degrees, const FreeAxes& is_free, const Spacing& spacing, Random& random) {
  const double angle = random.uniform(-most_degrees, most_degrees) * std::numbers::pi / 180;
  const std::array<double, 3> pivot = choose_pivot(is_free, random);
  Warp::Matrix matrix = Warp().matrix;
  for (int row = 0; row < 3; ++row) {
    for (int column = 0; column < 3; ++column) {
      if (!is_free[row] || !is_free[column]) continue;
      const double sign = column == (row + 1) % 3 ? -1 : 1;
      const double turn = row == column ? std::cos(angle) : sign * std::sin(angle) * pivot[3 - row - column];
      matrix[row][column] =
          (turn + (1 - std::cos(angle)) * pivot[row] * pivot[column]) * spacing[column] / spacing[row];
    }
  }
  return matrix;
}

void magnify(double factor, Warp& warp) {
  for (int row = 0; row < 3; ++row) {
    if (!warp.is_free[row]) continue;
    for (double& element : warp.matrix[row]) element /= factor;
  }
}

// The field moves the patch's voxels before the matrix does. A stronger one is also smoother, so that it never folds.
void deform(double strength, const Extent& patch, Random& random, Warp& warp) {
  const auto intervals = static_cast<int64_t>(std::clamp<double>(kMostShiftPerInterval / strength, 1, kMostIntervals));
  for (int axis = 0; axis < 3; ++axis) warp.control_points[axis] = warp.is_free[axis] ? intervals + 3 : 1;
  warp.controls.resize(3 * voxels_in(warp.control_points));
  for (size_t first = 0; first < warp.controls.size(); first += 3) {
    for (int column = 0; column < 3; ++column) {
      if (!warp.is_free[column]) continue;
      const double shift = random.uniform(-strength, strength) * patch[column];
      for (int row = 0; row < 3; ++row) warp.controls[first + row] += warp.matrix[row][column] * shift;
    }
  }
}

}  // namespace

FreeAxes free_axes(const Extent& patch, const Extent& volume, const Spacing& spacing) {
  FreeAxes is_free{};
  for (int axis = 0; axis < 3; ++axis) is_free[axis] = patch[axis] > 1 && volume[axis] > 1;
  if (std::ranges::count(is_free, true) < 3) return is_free;
  const auto is_coarse = [&](int axis) {
    return spacing[axis] >= kAnisotropy * std::max(spacing[(axis + 1) % 3], spacing[(axis + 2) % 3]);
  };
  const auto is_thin = [&](int axis) {
    return patch[axis] * kAnisotropy < std::min(patch[(axis + 1) % 3], patch[(axis + 2) % 3]);
  };
  const bool has_coarse_axis = is_coarse(0) || is_coarse(1) || is_coarse(2);
  for (int axis = 0; axis < 3; ++axis) is_free[axis] = has_coarse_axis ? !is_coarse(axis) : !is_thin(axis);
  return is_free;
}

bool may_warp(const PatchAugmentation& augmentation) {
  return augmentation.rotate > 0 || scales(augmentation) || augmentation.elastic > 0;
}

std::optional<Warp> choose_warp(const PatchAugmentation& augmentation, const Extent& patch, const FreeAxes& is_free,
                                const Spacing& spacing, Random& random) {
  const bool has_plane = std::ranges::count(is_free, true) >= 2;
  const bool is_rotated = augmentation.rotate > 0 && has_plane && random.uniform() < warp_probability(patch);
  const bool is_scaled = scales(augmentation) && random.uniform() < warp_probability(patch);
  const bool is_deformed = augmentation.elastic > 0 && random.uniform() < warp_probability(patch);
  if (!is_rotated && !is_scaled && !is_deformed) return std::nullopt;

  Warp warp{.is_free = is_free};
  if (is_rotated) warp.matrix = choose_rotation(augmentation.rotate, is_free, spacing, random);
  if (const auto [least, most] = augmentation.scale; is_scaled) {
    magnify(least * std::pow(most / least, random.uniform()), warp);
  }
  if (is_deformed) deform(augmentation.elastic, patch, random, warp);
  return warp;
}

}  // namespace traind
