#include "engine/data/format.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/channel_files.h"
#include "base/error.h"
#include "engine/data/recognition.h"

namespace traind {

std::vector<std::string_view> FormatDef::all_keys() const {
  std::vector<std::string_view> all = keys;
  if (preparation != Preparation::kNone) all.insert(all.end(), {"mean", "std"});
  if (letterboxes()) {
    all.insert(all.end(), {"interpolation", "foreground_probability", "augment.crop_size", "augment.scale",
                           "augment.mosaic", "augment.contrast", "augment.saturation", "augment.hue"});
  } else if (resizes()) {
    all.insert(all.end(), {"interpolation", "crop_pct", "crop_mode", "augment.crop_scale", "augment.rand_augment"});
  }
  if (resamples()) {
    all.insert(all.end(),
               {"patches_per_case", "augment.flip_axes", "augment.rotate", "augment.scale", "augment.elastic",
                "augment.contrast", "augment.gamma", "augment.blur", "augment.low_resolution"});
  }
  if (decodes()) all.insert(all.end(), {"alpha", "pixel_range"});
  if (resamples()) all.insert(all.end(), {"spacing", "clip", "normalization", "foreground_probability"});
  if (resamples() && !has_image_cases()) all.emplace_back("orientation");
  return all;
}

std::vector<std::string_view> FormatDef::input_extensions() const {
  if (resamples() && !has_image_cases()) {
    std::vector<std::string_view> endings(kScanEndings.begin(), kScanEndings.end());
    endings.emplace_back(".npy");
    return endings;
  }
  if (only_feeds_by_name) return {".csv", ".tsv", ".tab"};
  if (holds_inputs()) return {".npy"};
  return {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"};
}

const FormatDef& find_format(std::string_view name) {
  for (const FormatDef* format : all_formats()) {
    if (format->name == name) return *format;
  }
  refuse("there is no format {:?}", name);
}

const FormatDef* only_format_with(std::string_view target) {
  const auto gives = [&](const FormatDef* format) {
    return format->reads_files() && std::ranges::count(format->targets, target) > 0;
  };
  return std::ranges::count_if(all_formats(), gives) == 1 ? *std::ranges::find_if(all_formats(), gives) : nullptr;
}

const FormatDef& recognise_format(const Source& source, const std::filesystem::path& path) {
  std::vector<std::string_view> layouts;
  for (const FormatDef* format : all_formats()) {
    if (!format->reads_files()) continue;
    if (is_recognised_by(*format, source, path)) return *format;
    layouts.push_back(format->layout);
  }
  refuse("the format of {} cannot be told from its name; set data.format, or give one of these: {}", path.string(),
         fmt::join(layouts, "; "));
}

}  // namespace traind
