#pragma once

// The augmentations that change a patch's values and leave its mask alone.

#include <span>
#include <vector>

#include "engine/data/transform.h"
#include "engine/data/volumes/warp.h"

namespace traind {

// A patch's f32[D,H,W,C]. Each method changes it in place.
class PatchFilters {
 public:
  PatchFilters(std::span<float> values, const Extent& size, const FreeAxes& is_free, std::vector<float>& scratch);
  // What `scratch` grows to.
  static int64_t scratch_bytes(const Extent& size);

  // Applies each of the four below with its own probability. What is switched off draws no random numbers.
  void augment(const PatchAugmentation& augmentation, Random& random);

  // A Gaussian, cut off at three deviations, with the patch's edges repeated.
  void blur(double deviation);
  // Keeps the nearest voxels of a grid with this share of them along each axis, and interpolates those linearly.
  void lower_resolution(double share);
  // About the mean, and limited to the range that the values had.
  void scale_contrast(int64_t channel, double factor);
  // Raises the values' distances from their least, or from their most, to a power. Keeps their mean and deviation.
  void correct_gamma(int64_t channel, double exponent, bool from_most);

 private:
  template <typename Taps>
  void filter(int axis, const Taps& for_each_tap);

  const std::span<float> values_;
  const Extent size_;
  const int64_t channels_;
  const FreeAxes is_free_;
  std::vector<float>& scratch_;
};

}  // namespace traind
