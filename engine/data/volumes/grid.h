#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace traind {

inline constexpr int64_t kMaxVoxels = int64_t{1} << 31;

// Voxels along D, H and W. Unless it has been turned, these are a NIfTI file's i, j and k.
using Extent = std::array<int64_t, 3>;
// Millimetres between voxels, along the same axes.
using Spacing = std::array<double, 3>;

inline int64_t voxels_in(const Extent& extent) { return extent[0] * extent[1] * extent[2]; }

// How a volume lies in a file: channel after channel, and each as planes of rows.
struct VolumeLayout {
  Extent extent{};
  int64_t channels = 1;
  // Whether D varies fastest, as in NIfTI, so that there is a plane for each W. Otherwise W does.
  bool reversed = false;

  // Turns D,H,W into plane, row, column, and back.
  Extent stored(const Extent& axes) const { return reversed ? Extent{axes[2], axes[1], axes[0]} : axes; }
  Extent stored() const { return stored(extent); }
  int64_t planes() const { return stored()[0]; }
  int64_t plane_voxels() const { return stored()[1] * stored()[2]; }

  bool operator==(const VolumeLayout&) const = default;
};

// Takes the planes of a volume, one after another.
using PlaneSink = std::function<void(std::span<float>)>;

// In the place of an orientation: affines are ignored, and every file's voxels are taken in their stored order.
inline constexpr std::string_view kAsStored = "stored";

// The least value and the most.
using Bounds = std::array<double, 2>;

// kCase standardises a channel of each case by itself, unclipped. kFixed takes `clip`, `mean` and `deviation`.
enum class Normalization { kCase, kFixed };

// What is done to a scan before the model sees it, in this order. Arrays in .npy files are used as they are.
struct Preprocessing {
  // Such as "RAS". `spacing` is along the axes of the turned volume.
  std::string orientation;
  std::optional<Spacing> spacing;
  // Each of the rest has no entry, one for all channels, or one for each.
  std::vector<Bounds> clip;
  std::vector<double> mean;
  std::vector<double> deviation;
  // Without any, every channel is clipped, and then standardised by `mean` and `deviation`, or if there are none, by
  // its own in each case.
  std::vector<Normalization> normalization;

  bool is_by_case(int64_t channel) const {
    return !normalization.empty() && normalization[channel % normalization.size()] == Normalization::kCase;
  }
  // Whether `mean` and `deviation` apply.
  bool is_fixed(int64_t channel) const { return !mean.empty() && !is_by_case(channel); }
  std::optional<Bounds> clip_of(int64_t channel) const {
    return clip.empty() || is_by_case(channel) ? std::nullopt : std::optional(clip[channel % clip.size()]);
  }
};

}  // namespace traind
