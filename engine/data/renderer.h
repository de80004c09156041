#pragma once

#include <cstdint>
#include <span>

#include "engine/data/image.h"
#include "engine/data/rand_augment.h"
#include "engine/data/transform.h"

namespace traind {

// Crops, resizes, turns upright and flips an image in one pass over its rows, with Pillow's antialiasing filters, and
// then augments it. Each thread needs its own.
class Renderer {
 public:
  explicit Renderer(const Transform& transform) : transform_(transform), rand_augment_(transform) {}

  // The most memory that rendering takes: the first part for any image, and the second while this one is rendered.
  static int64_t bytes(const Transform& transform);
  static int64_t bytes(const Image::Header& header);
  // What squashing adds to the first part, for images with sides of up to this length.
  static int64_t squashing_bytes(const Transform& transform, int64_t longest_side);

  // How far a decoder may shrink an image whose crop has this many pixels for each of the result's, along either side.
  static int shrink_for(double scale, int most_shrink);
  // How far `render` has this image shrunk.
  int shrink_for(const Image::Header& header, Random random) const;

  const Transform& transform() const { return transform_; }

  // Fills `out`: H,W,C, with 1 or 3 channels.
  void render(Image& image, Random& random, std::span<uint8_t> out);
  // Without a random crop, these two in turn do the same.
  void crop_centre(Image& image, std::span<uint8_t> out) const;
  void flip_and_augment(Random& random, std::span<uint8_t> out);

 private:
  // Both crops are of the upright image.
  Crop choose_upright_crop(const Image::Header& header, Random& random) const;
  int shrink_for(const Image::Header& header, const Crop& crop) const;
  void resize(Image& image, Crop crop, bool flips, std::span<uint8_t> out) const;
  void augment(Random& random, std::span<uint8_t> out);

  Transform transform_;
  RandAugment rand_augment_;
};

}  // namespace traind
