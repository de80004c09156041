#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "engine/tensor/random.h"

namespace traind {

enum class Interpolation { kBilinear, kBicubic };

// How a stored sample becomes the model's input.
struct Transform {
  int64_t height = 0;
  int64_t width = 0;
  int64_t channels = 0;
  Interpolation interpolation = Interpolation::kBilinear;
  // The share of the shorter side that the centre crop keeps.
  double crop_pct = 1;
  // If set, a random crop that keeps between these shares of the area replaces the centre crop.
  std::optional<std::array<double, 2>> crop_scale;
  // The probability of a horizontal flip.
  double flip = 0;

  int64_t elements() const { return height * width * channels; }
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
