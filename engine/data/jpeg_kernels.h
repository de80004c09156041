#pragma once

// The arithmetic of decoding a JPEG. It gives the bits of libjpeg's defaults, which Pillow and torchvision use.

#include <cstdint>
#include <span>

#include "engine/data/image.h"

namespace traind {

// False on a processor without vectors, where the kernels must not be called.
bool has_jpeg_kernels();

// The coefficients of two blocks that lie side by side, in the order in which the inverse DCT multiplies them.
struct alignas(32) BlockPair {
  // The place of a coefficient of the left block.
  static constexpr int place_of(int row, int column) {
    constexpr int kOrderOfRows[]{0, 4, 2, 5, 1, 6, 3, 7};
    return kOrderOfRows[row] / 2 * 32 + column / 4 * 16 + column % 4 * 2 + kOrderOfRows[row] % 2;
  }
  // What the right block adds to that.
  static constexpr int kRight = 8;

  int16_t values[128];
};

// Where a pair's 16 x 8 samples go.
struct PairOutput {
  const BlockPair* quantisers;
  uint8_t* samples;
  int64_t pitch;
};

// Dequantises and transforms one pair for each output, and zeros it.
void inverse_dct(BlockPair* pairs, std::span<const PairOutput> outputs);

// The row of a chroma plane that covers a row of pixels, and the next nearest. Unless rows are halved, they are the
// same.
struct ChromaRows {
  const uint8_t* near;
  const uint8_t* far;
};

// One whole row of an image.
struct PlanarRow {
  Image::Planes planes;
  const uint8_t* luma;
  ChromaRows blue;
  ChromaRows red;
  int64_t width;
};

// The pixels past `right` that convert_row may read and write.
inline constexpr int64_t kColourSlack = 64;

// Gives the pixels from `left`, which is even, to `right` as RGB. `scratch` has a value for each, and four slacks.
void convert_row(const PlanarRow& row, int64_t left, int64_t right, int16_t* scratch, uint8_t* rgb);

}  // namespace traind
