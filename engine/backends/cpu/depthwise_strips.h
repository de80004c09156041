#pragma once

// The inner loops of depthwise convolutions. A strip is a few neighbouring pixels of one row, which stay in registers,
// a vector of channels at a time, while the rows of the window pass by.

#include <array>
#include <cstdint>

#include "engine/backends/cpu/lookahead.h"

namespace traind::cpu {

constexpr std::array<int, 4> kStripWidths{7, 4, 2, 1};

// A run of adjacent strips of one width. "Pixels" belong to the tensor that the strips lie in, and "sources" to the
// tensor that their windows cover. If the channels do not fill the last vector, it overlaps the one before.
struct Strips {
  int64_t count;
  int64_t channels;

  // For each row of the window, the source pixels that the first strip covers. Padding points to zeros.
  const float* const* sources;
  int64_t rows;

  float* pixels;  // The weight gradient only reads the pixels.
  int64_t pixel_stride;

  float* weights;             // The weights or their gradients, as [vector of channels][tap][lane].
  int64_t vector_stride;      // All strides count floats.
  const int64_t* row_starts;  // The weight that meets each row's first source.
  int64_t tap_stride;

  // The two prefetchers advance once for each vector of each strip.
  Lookahead next_sources;
  Lookahead next_pixels;
};

struct StripKernel {
  void (*convolve)(Strips& strips);   // Writes the pixels.
  void (*correlate)(Strips& strips);  // Adds to the weights' gradients.
};

struct StripKernels {
  int64_t lanes;

  // Finds the kernel for `width` pixels that each read `taps` sources of a row, at a stride of `step`. Its functions
  // are null if there is no such kernel.
  StripKernel (*find)(int64_t taps, int64_t step, int width);
};

// Returns the kernels for this processor's best instruction set.
StripKernels strip_kernels();

}  // namespace traind::cpu
