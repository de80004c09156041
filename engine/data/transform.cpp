#include "engine/data/transform.h"

#include <algorithm>
#include <cmath>

namespace traind {
namespace {

constexpr double kMostStretch = 4.0 / 3.0;
constexpr int kCropAttempts = 10;

Crop random_crop(const Transform& transform, double width, double height, Random& random) {
  const auto [least, most] = *transform.crop_scale;
  const bool squashes = transform.crop_mode == CropMode::kSquash;
  if (squashes && least == 1) return {{0, width}, {0, height}};
  const double aspect = squashes ? width / height : static_cast<double>(transform.width) / transform.height;
  const auto anywhere = [&](double length, double room) {
    return Interval{static_cast<double>(random.below(std::lround(room - length) + 1)), length};
  };
  for (int attempt = 0; attempt < kCropAttempts; ++attempt) {
    const double area = width * height * random.uniform(least, most);
    const double ratio = aspect * std::pow(kMostStretch, random.uniform(-1, 1));
    const double across = std::round(std::sqrt(area * ratio));
    const double down = std::round(std::sqrt(area / ratio));
    if (across >= 1 && across <= width && down >= 1 && down <= height) {
      return {anywhere(across, width), anywhere(down, height)};
    }
  }
  const auto centred = [](double wanted, double room) {
    const double length = std::clamp(std::round(wanted), 1.0, room);
    return Interval{std::floor((room - length) / 2), length};
  };
  return {centred(height * aspect * kMostStretch, width), centred(width / aspect * kMostStretch, height)};
}

// Rounds as resizing to whole pixels and then cropping does, so that exported weights see the same pixels in timm.
Crop centre_crop(const Transform& transform, double width, double height) {
  const double least_width = std::floor(transform.width / transform.crop_pct);
  const double least_height = std::floor(transform.height / transform.crop_pct);
  const auto centred = [&](double kept, double resized, double stored) {
    const double half = (resized - kept) / 2;
    const double margin = transform.crop_mode == CropMode::kCenterFloor ? std::floor(half) : std::nearbyint(half);
    return Interval{margin * stored / resized, kept * stored / resized};
  };
  if (transform.crop_mode == CropMode::kSquash) {
    return {centred(transform.width, least_width, width), centred(transform.height, least_height, height)};
  }
  return {centred(transform.width, std::max(least_width, std::floor(least_height * width / height)), width),
          centred(transform.height, std::max(least_height, std::floor(least_width * height / width)), height)};
}

}  // namespace

Crop choose_crop(const Transform& transform, int64_t width, int64_t height, Random& random) {
  return transform.crop_scale ? random_crop(transform, width, height, random) : centre_crop(transform, width, height);
}

}  // namespace traind
