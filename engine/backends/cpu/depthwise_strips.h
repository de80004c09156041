#pragma once

// The inner loops of depthwise convolutions. A strip is a few neighbouring pixels of one row, which stay in registers,
// a vector of channels at a time, while the rows of the window pass by.

#include <array>
#include <cstdint>

#include "engine/backends/cpu/lookahead.h"

namespace traind::cpu {

constexpr std::array<int, 4> kStripWidths{7, 4, 2, 1};

// Equal strips that follow each other. "Pixels" are the side that a strip lies on, and "sources" the side that its
// windows cover. If the channels do not fill the last vector, it overlaps the one before.
struct Strips {
  int64_t count;
  int64_t channels;

  // For each row of the window, the source pixels that the first strip covers. Padding points to zeros.
  const float* const* sources;
  int64_t rows;

  float* pixels;  // The weight gradient only reads them.
  int64_t pixel_stride;

  float* weights;             // Or their gradients, as [vector of channels][tap][lane].
  int64_t vector_stride;      // All of these count floats.
  const int64_t* row_starts;  // The weight that meets each row's first source.
  int64_t tap_stride;

  // Both advance once for each vector of each strip.
  Lookahead next_sources;
  Lookahead next_pixels;
};

struct StripKernel {
  void (*convolve)(Strips& strips);   // Writes the pixels.
  void (*correlate)(Strips& strips);  // Adds to the weights' gradients.
};

struct StripKernels {
  int64_t lanes;

  // For `width` pixels that each read `taps` sources of a row, `step` after the pixel before. Null if there is none.
  StripKernel (*find)(int64_t taps, int64_t step, int width);
};

// For this processor's best instruction set.
StripKernels strip_kernels();

}  // namespace traind::cpu
