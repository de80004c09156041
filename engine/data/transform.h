#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "engine/data/boxes/pyramid.h"
#include "engine/tensor/random.h"
#include "engine/tensor/type.h"

namespace traind {

enum class Interpolation { kBilinear, kBicubic };

// How an image of another shape than the model's input gets that shape: by cropping, or by stretching. Half of an odd
// margin is rounded to an even number, as in torchvision, or with kCenterFloor down, as in Transformers.
enum class CropMode { kCenter, kSquash, kCenterFloor };

// The least and the most.
using PixelRange = std::array<int32_t, 2>;

// How a photo's samples become bytes of grey or RGB.
struct Decoding {
  // The shade behind transparent pixels. Without one, alpha is left out, and so are any further bands and pages.
  std::optional<uint8_t> background = UINT8_MAX;
  // Black and white, for samples of 16 bits. Without it, they are the ends of their type's range.
  std::optional<PixelRange> range;
};

// Random changes to a patch of a volume, or of an image with a mask. Each is the job's `data.augment` key of its name.
struct PatchAugmentation {
  // Along D, H and W. Those of an image's patch are H, nothing and W.
  std::array<bool, 3> flip_axes{true, true, true};
  double rotate = 0;
  std::array<double, 2> scale{1, 1};
  double elastic = 0;
  double contrast = 0;
  double gamma = 0;
  double blur = 0;
  double low_resolution = 0;
};

// How a photo with boxes becomes a sample. From `scale` on, each is the job's `data.augment` key of its name.
struct BoxTransform {
  // The frame that a photo is letterboxed into. A smaller sample is a crop of that.
  int64_t frame_height = 0;
  int64_t frame_width = 0;
  // Of the model's pyramid.
  std::vector<int64_t> strides;

  std::array<double, 2> scale{1, 1};
  double mosaic = 0;
  double contrast = 0;
  double saturation = 0;
  double hue = 0;
};

// How a stored sample becomes the model's input. The steps run in the order of their fields.
struct Transform {
  int64_t height = 0;
  int64_t width = 0;
  int64_t channels = 0;
  // 0 for images.
  int64_t depth = 0;

  Interpolation interpolation = Interpolation::kBilinear;
  CropMode crop_mode = CropMode::kCenter;
  // The share of the shorter side that the centre crop keeps, or with kSquash of each side.
  double crop_pct = 1;
  // If set, a random crop that keeps between these shares of the area replaces the centre crop.
  std::optional<std::array<double, 2>> crop_scale;
  // The probability that a volume's patch is placed on foreground, or a crop on a box.
  double foreground_probability = 0;
  PatchAugmentation patch;
  // If set, photos are letterboxed, and the fields above from `crop_mode` to `crop_scale` do not apply.
  std::optional<BoxTransform> boxes;
  // The probability of a flip: of an image from left to right, and of a volume along each axis in turn.
  double flip = 0;
  // RandAugment's magnitude, up to 10. 0 is none.
  double rand_augment = 0;
  // How far values may be scaled, up or down.
  double brightness = 0;
  // The deviation of added Gaussian noise, in the units of a normalised sample.
  double noise = 0;
  // Per channel, or one for all, where white is 1. They are for u8 samples only.
  std::vector<double> mean;
  std::vector<double> std;
  // The probability that a rectangle is replaced by noise.
  double erase = 0;

  // For photos, before all of the above.
  Decoding decoding;

  // [D,]H,W, and that with C.
  Shape extents() const { return depth > 0 ? Shape{depth, height, width} : Shape{height, width}; }
  Shape shape() const { return depth > 0 ? Shape{depth, height, width, channels} : Shape{height, width, channels}; }
  // An image with a mask is a volume of H x 1 x W, whose planes are its rows, and so is its patch.
  std::array<int64_t, 3> patch_extent() const { return {depth > 0 ? depth : height, depth > 0 ? height : 1, width}; }
  // Only with `boxes`.
  Pyramid pyramid() const { return {height, width, boxes->strides}; }
  int64_t elements() const { return shape().count(); }
  double mean_of(int64_t channel) const { return mean.empty() ? 0 : mean[channel % mean.size()]; }
  double std_of(int64_t channel) const { return std.empty() ? 1 : std[channel % std.size()]; }
};

// A rectangle of a transformed sample, which goes through every slice of a volume.
struct Box {
  int64_t top = 0;
  int64_t left = 0;
  int64_t height = 0;
  int64_t width = 0;

  // Calls visit(first, count) with the elements of each row.
  template <typename Visit>
  void for_each_row(const Transform& transform, Visit visit) const {
    for (int64_t slice = 0; slice < std::max<int64_t>(transform.depth, 1); ++slice) {
      for (int64_t y = top; y < top + height; ++y) {
        visit(((slice * transform.height + y) * transform.width + left) * transform.channels,
              width * transform.channels);
      }
    }
  }
};

// A stretch of one axis of an image, in pixels.
struct Interval {
  double start = 0;
  double length = 0;
};

struct Crop {
  Interval x;
  Interval y;
};

// The part of an image to show: torchvision's RandomResizedCrop, or its Resize followed by CenterCrop.
Crop choose_crop(const Transform& transform, int64_t width, int64_t height, Random& random);

}  // namespace traind
