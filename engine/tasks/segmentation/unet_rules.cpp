#include "engine/tasks/segmentation/unet_rules.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "engine/tensor/arithmetic.h"

namespace traind {
namespace {

// Slices are thick if they are this many times as far apart as their pixels, and as many times fewer.
constexpr double kAnisotropy = 3;
// Of the coarsest level.
constexpr int64_t kLeastSide = 4;
constexpr int kMostLevels = 9;
// The smallest patch has no side below this, unless the cases have.
constexpr int64_t kLeastPatchSide = 16;
constexpr int64_t kMostPatchVoxels = int64_t{1} << 24;

// Interpolates between ranks, as NumPy does.
template <typename Measure>
double percentile(const DatasetFingerprint& data, double share, Measure measure) {
  std::vector<double> values(data.cases.size());
  std::ranges::transform(data.cases, values.begin(), measure);
  std::ranges::sort(values);
  const double rank = share * static_cast<double>(values.size() - 1);
  return std::lerp(values[std::floor(rank)], values[std::ceil(rank)], rank - std::floor(rank));
}

double side_of(const DatasetFingerprint::Case& one, int axis, const std::optional<Spacing>& spacing) {
  const double scale = spacing ? one.spacing[axis] / (*spacing)[axis] : 1;
  return std::max(1.0, std::round(static_cast<double>(one.extent[axis]) * scale));
}

// The sides that an axis may have, rising to the first that holds `extent`.
std::vector<int64_t> sides_for(int64_t extent, int64_t multiple) {
  if (extent == 1) return {1};
  const int64_t least = std::max(std::min(extent, kLeastPatchSide), 2 * multiple);
  std::vector<int64_t> sides;
  for (int64_t side = 2, step = 1; sides.empty() || sides.back() < extent; side += step) {
    if (side == 2 * kLeastSide * step) step *= 2;
    const int64_t fitting = round_up(side, multiple);
    if (fitting >= least && (sides.empty() || fitting > sides.back())) sides.push_back(fitting);
  }
  return sides;
}

// The axes that `counts` takes and whose spacing is within twice the finest of those.
template <typename Counts>
std::array<bool, 3> fine_axes(const Spacing& spacing, Counts counts) {
  double finest = std::numeric_limits<double>::infinity();
  for (int axis = 0; axis < 3; ++axis) finest = counts(axis) ? std::min(finest, spacing[axis]) : finest;
  std::array<bool, 3> is_fine{};
  for (int axis = 0; axis < 3; ++axis) is_fine[axis] = counts(axis) && spacing[axis] < 2 * finest;
  return is_fine;
}

}  // namespace

TargetSpacing target_spacing(const DatasetFingerprint& data) {
  TargetSpacing target;
  Spacing& spacing = target.spacing;
  for (int axis = 0; axis < 3; ++axis) {
    spacing[axis] = percentile(data, 0.5, [&](const auto& one) { return one.spacing[axis]; });
  }
  const Extent extent = median_extent(data, std::nullopt);
  const auto coarsest = static_cast<int>(std::ranges::max_element(spacing) - spacing.begin());
  const int first = (coarsest + 1) % 3;
  const int second = (coarsest + 2) % 3;
  const double in_plane = std::max(spacing[first], spacing[second]);
  if (spacing[coarsest] > kAnisotropy * in_plane && extent[coarsest] > 1 &&
      extent[coarsest] * kAnisotropy < std::min(extent[first], extent[second])) {
    target.thick_axis = coarsest;
    spacing[coarsest] =
        std::max(in_plane, percentile(data, 0.1, [&](const auto& one) { return one.spacing[coarsest]; }));
  }
  return target;
}

Extent median_extent(const DatasetFingerprint& data, const std::optional<Spacing>& spacing) {
  Extent median{};
  for (int axis = 0; axis < 3; ++axis) {
    median[axis] = std::llround(percentile(data, 0.5, [&](const auto& one) { return side_of(one, axis, spacing); }));
  }
  return median;
}

double mean_voxels(const DatasetFingerprint& data, const std::optional<Spacing>& spacing) {
  double total = 0;
  for (const auto& one : data.cases) {
    total += side_of(one, 0, spacing) * side_of(one, 1, spacing) * side_of(one, 2, spacing);
  }
  return total / static_cast<double>(data.cases.size());
}

// From the top down, it shortens the side that covers the largest share of the median case.
std::vector<Extent> patch_ladder(const Extent& median, const Extent& multiples) {
  std::array<std::vector<int64_t>, 3> sides;
  for (int axis = 0; axis < 3; ++axis) sides[axis] = sides_for(median[axis], multiples[axis]);
  const auto coverage = [&](int axis) {
    return sides[axis].size() > 1 ? static_cast<double>(sides[axis].back()) / static_cast<double>(median[axis]) : 0;
  };
  std::vector<Extent> ladder;
  while (true) {
    const Extent patch{sides[0].back(), sides[1].back(), sides[2].back()};
    const int widest = std::ranges::max({0, 1, 2}, {}, coverage);
    const bool is_smallest = sides[widest].size() == 1;
    if (voxels_in(patch) <= kMostPatchVoxels || is_smallest) ladder.push_back(patch);
    if (is_smallest) break;
    sides[widest].pop_back();
  }
  std::ranges::reverse(ladder);
  return ladder;
}

std::vector<Extent> strides_for(const Extent& patch, const Spacing& spacing, std::optional<int> levels) {
  std::vector<Extent> strides{{1, 1, 1}};
  Extent sides = patch;
  Spacing apart = spacing;
  while (std::ssize(strides) < levels.value_or(kMostLevels)) {
    // Levels that were asked for may go below the usual least side.
    const int64_t least = levels && std::ranges::max(sides) < 2 * kLeastSide ? 2 : kLeastSide;
    const auto halves = fine_axes(apart, [&](int axis) { return sides[axis] >= 2 * least && sides[axis] % 2 == 0; });
    Extent stride{1, 1, 1};
    int64_t longest = 0;
    for (int axis = 0; axis < 3; ++axis) {
      if (!halves[axis]) continue;
      longest = std::max(longest, sides[axis]);
      stride[axis] = 2;
      sides[axis] /= 2;
      apart[axis] *= 2;
    }
    // One axis alone is worth a level only if it is long.
    const bool is_worthwhile = voxels_in(stride) > 2 || longest >= 3 * kLeastSide;
    if (!levels && !is_worthwhile) break;
    strides.push_back(stride);
  }
  return strides;
}

std::vector<Extent> kernels_for(const Extent& patch, const Spacing& spacing, const std::vector<Extent>& strides) {
  std::vector<Extent> kernels;
  Extent kernel{1, 1, 1};
  Spacing apart = spacing;
  for (const Extent& stride : strides) {
    for (int axis = 0; axis < 3; ++axis) apart[axis] *= static_cast<double>(stride[axis]);
    const auto is_fine = fine_axes(apart, [&](int axis) { return patch[axis] > 1; });
    const bool is_last = kernels.size() + 1 == strides.size();
    for (int axis = 0; axis < 3; ++axis) {
      if (is_fine[axis] || (is_last && patch[axis] > 1)) kernel[axis] = 3;
    }
    kernels.push_back(kernel);
  }
  return kernels;
}

}  // namespace traind
