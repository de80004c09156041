#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/data/transform.h"

namespace traind {

// timm's rand-mM-mstd0.5-inc1, with Pillow's arithmetic, on a transformed photo. Each thread needs its own.
class RandAugment {
 public:
  enum class Op {
    kAutoContrast,
    kEqualize,
    kInvert,
    kRotate,
    kPosterize,
    kSolarize,
    kSolarizeAdd,
    kColor,
    kContrast,
    kBrightness,
    kSharpness,
    kShearX,
    kShearY,
    kTranslateX,
    kTranslateY,
  };
  static constexpr int kOps = 15;

  explicit RandAugment(Transform transform);
  static int64_t bytes(const Transform& transform);

  // Draws two ops, and applies each with a chance of a half. Does nothing at a magnitude of 0.
  void apply(Random& random, std::span<uint8_t> pixels);
  // `magnitude` is from -10 to 10. Its sign is the direction, for an op that has one.
  void apply(Op op, double magnitude, std::span<uint8_t> pixels);

 private:
  using Pixel = float __attribute__((vector_size(16)));
  // Output position (x, y) shows input position (xx x + xy y + x0, yx x + yy y + y0).
  struct Affine {
    double xx = 1, xy = 0, x0 = 0;
    double yx = 0, yy = 1, y0 = 0;
  };

  void copy(std::span<const uint8_t> pixels);
  void store(Pixel pixel, uint8_t* to) const;
  Pixel interpolate(double x, double y) const;
  void warp(const Affine& map, std::span<uint8_t> pixels);
  void rotate(double degrees, std::span<uint8_t> pixels);
  void sharpen(float factor, std::span<uint8_t> pixels);

  Transform transform_;
  // The photo before an op that reads neighbours.
  std::vector<Pixel> original_;
};

}  // namespace traind
