#include "worker/config/unet_data.h"

#include <fmt/format.h>

#include <algorithm>

#include "engine/tasks/segmentation/unet_rules.h"
#include "worker/config/data_defaults.h"
#include "worker/config/extents.h"

namespace traind {
namespace {

// The voxels across that a class keeps at a coarser spacing.
constexpr double kLeastThickness = 12;
constexpr std::array kCoarsenings{1.5, 2.0, 3.0, 4.0, 6.0, 8.0};

// Six digits keep a side of thousands of voxels as it is.
double rounded(double value) { return std::stod(fmt::format("{:.6g}", value)); }

std::string as_list(const auto& values) { return fmt::format("[{}]", fmt::join(values, ", ")); }

// The axes whose spacing is finer than `least` get that.
Spacing coarsened(Spacing spacing, const Extent& median, double least) {
  for (int axis = 0; axis < 3; ++axis) {
    if (median[axis] > 1) spacing[axis] = std::max(spacing[axis], least);
  }
  return spacing;
}

Spacing coarsest_useful(const DatasetFingerprint& fingerprint, const Spacing& own, double affordable_voxels) {
  const Extent median = median_extent(fingerprint, own);
  Spacing chosen = own;
  for (const double factor : kCoarsenings) {
    if (static_cast<double>(voxels_in(median_extent(fingerprint, chosen))) <= affordable_voxels) break;
    const Spacing next = coarsened(own, median, factor * std::ranges::min(own));
    const auto stays_thick = [&](int axis) {
      return next[axis] == own[axis] || fingerprint.thickness[axis] >= kLeastThickness * next[axis];
    };
    if (!std::ranges::all_of(std::array{0, 1, 2}, stays_thick)) break;
    chosen = next;
  }
  return chosen;
}

void normalize_alike(v1::DataSpec& data, const DatasetFingerprint& fingerprint, const WeightsFile* backbone,
                     Choices& choices) {
  const bool takes_backbones =
      backbone != nullptr && backbone->preprocessing.mean_size() == std::ssize(fingerprint.channels);
  if (takes_backbones) {
    *data.mutable_mean() = backbone->preprocessing.mean();
    *data.mutable_std() = backbone->preprocessing.std();
  } else {
    for (const Intensities& channel : fingerprint.channels) {
      data.add_mean(rounded(channel.mean));
      data.add_std(rounded(channel.deviation));
    }
  }
  data.add_normalization("fixed");
  add_choice(choices, "data.normalization", R"(["fixed"])",
             fmt::format("a colour or a tile's shade means the same in every image, so all get {} mean and std",
                         takes_backbones ? "the backbone's" : "the set's"));
}

}  // namespace

void choose_spacing(v1::DataSpec& data, const DatasetFingerprint& fingerprint, int axes, double affordable_voxels,
                    Choices& choices) {
  if (!data.spacing().empty()) return;
  const auto [own, thick_axis] = target_spacing(fingerprint);
  const Spacing spacing = coarsest_useful(fingerprint, own, affordable_voxels);
  for (const double apart : on_own_axes(spacing, axes)) data.add_spacing(rounded(apart));
  std::string reason = axes == 2 ? "the images keep their size" : "the median of the cases";
  if (thick_axis) reason += fmt::format(", and the 10th percentile along axis {}, whose slices are thick", *thick_axis);
  if (spacing != own) {
    reason = fmt::format(
        "coarser than the cases' {:.3g}, so that a patch sees more within max_seconds; each class stays {} {} thick",
        fmt::join(on_own_axes(own, axes), " x "), kLeastThickness, axes == 2 ? "pixels" : "voxels");
  }
  add_choice(choices, "data.spacing", as_list(data.spacing()), reason);
}

void choose_normalization(v1::DataSpec& data, const DatasetFingerprint& fingerprint, const WeightsFile* backbone,
                          Choices& choices) {
  if (!data.normalization().empty() || !data.mean().empty() || !data.std().empty() || !data.clip().empty()) return;
  const bool is_colour = fingerprint.channels.size() == 3;
  if (fingerprint.has_byte_images && (is_colour || may_be_tile(median_extent(fingerprint, std::nullopt)))) {
    return normalize_alike(data, fingerprint, backbone, choices);
  }
  const auto is_ct = [](const Intensities& channel) {
    return channel.is_ct && rounded(channel.foreground_low) < rounded(channel.foreground_high);
  };
  if (std::ranges::none_of(fingerprint.channels, is_ct)) {
    data.add_normalization("case");
    return add_choice(choices, "data.normalization", R"(["case"])",
                      "the values have no fixed unit, so each case is standardised by itself");
  }
  for (const Intensities& channel : fingerprint.channels) {
    const bool is_fixed = is_ct(channel);
    data.add_normalization(is_fixed ? "fixed" : "case");
    data.add_clip(is_fixed ? rounded(channel.foreground_low) : 0);
    data.add_clip(is_fixed ? rounded(channel.foreground_high) : 1);
    data.add_mean(is_fixed ? rounded(channel.foreground_mean) : 0);
    data.add_std(is_fixed ? rounded(channel.foreground_deviation) : 1);
  }
  add_choice(choices, "data.normalization", fmt::format("[{:?}]", fmt::join(data.normalization(), ", ")),
             "CT has a fixed unit, so it gets the mean and std of the set's foreground");
  add_choice(choices, "data.clip", as_list(data.clip()), "the 0.5th and 99.5th percentiles of the foreground");
}

// The strengths are nnU-Net's, with a mild elastic warp.
void choose_augmentation(v1::DataSpec& data, const DatasetFingerprint& fingerprint, int axes, Choices& choices) {
  if (data.augment().has_enabled() && !data.augment().enabled()) return;
  const std::vector<bool> is_sided = on_own_axes(fingerprint.is_sided, axes);
  v1::DataSpec usual;
  v1::AugmentSpec& augment = *usual.mutable_augment();
  const v1::AugmentSpec& given = data.augment();
  const bool may_flip = !given.has_flip() || given.flip() > 0;
  if (may_flip && given.flip_axes().empty()) {
    for (int axis = 0; axis < axes; ++axis) {
      if (!is_sided[axis]) augment.add_flip_axes(axis);
    }
    if (!augment.flip_axes().empty()) {
      add_choice(choices, "data.augment.flip_axes", as_list(augment.flip_axes()),
                 "no class keeps to a side along these; a flip of 0 mirrors along none");
    } else if (!given.has_flip()) {
      add_choice(choices, "data.augment.flip", "0", "the classes may differ by side");
    }
  }
  const auto& flip_axes = given.flip_axes().empty() ? augment.flip_axes() : given.flip_axes();
  augment.set_flip(flip_axes.empty() ? 0 : 0.5);
  // Half a turn swaps sides as two mirrors do.
  const bool mirrors_both_ways =
      may_flip && std::ranges::count(flip_axes, 0) > 0 && std::ranges::count(flip_axes, 1) > 0;
  augment.set_rotate(axes == 2 && mirrors_both_ways ? 180 : 30);
  augment.add_scale(0.7);
  augment.add_scale(1.4);
  augment.set_elastic(0.05);
  augment.set_brightness(0.25);
  augment.set_contrast(0.25);
  augment.set_gamma(0.5);
  augment.set_blur(1);
  augment.set_low_resolution(0.5);
  data = merged_data(usual, data);
}

}  // namespace traind
