#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/data/picture.h"
#include "engine/data/transform.h"

namespace traind {

// Crops, resizes, turns upright and flips a picture in one pass over its rows, with Pillow's antialiasing filters.
// It keeps its buffers from one picture to the next, so each thread has its own.
class Renderer {
 public:
  explicit Renderer(const Transform& transform);

  // The most memory that rendering takes: the first part for any picture, and the second for this one's size.
  static int64_t bytes(const Transform& transform);
  static int64_t bytes(const Picture::Header& header);

  // Fills `out`: H,W,C, with 1 or 3 channels.
  void render(Picture& picture, Random& random, std::span<uint8_t> out);

 private:
  using Pixel = float __attribute__((vector_size(16)));

  // For each output along one axis, the inputs that it is a weighted sum of.
  struct Filter {
    struct Taps {
      int32_t first;
      int32_t count;
    };
    std::vector<Taps> taps;
    // `pitch` for each output.
    std::vector<float> weights;
    int64_t pitch = 0;

    void prepare(Interpolation interpolation, Interval crop, int64_t inputs, int64_t outputs);
    int64_t begin() const { return taps.front().first; }
    int64_t end() const { return taps.back().first + taps.back().count; }
  };

  void resample(Picture& picture, int shrink);
  void resample_row(const uint8_t* row, int channels);
  void store(bool transposed, bool mirror_x, bool mirror_y, std::span<uint8_t> out) const;

  Transform transform_;
  Filter across_;
  Filter down_;
  std::vector<Pixel> source_row_;
  std::vector<Pixel> narrow_row_;
  // The output, in the picture's stored orientation.
  std::vector<Pixel> sums_;
};

}  // namespace traind
