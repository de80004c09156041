#pragma once

// The two kinds of matrix product that matmul and direct convolutions reduce to.

#include "engine/backends/cpu/kernels.h"
#include "engine/backends/cpu/products/regions.h"

namespace traind::cpu {

// c[sample][pixel][column] = the sum, over a pixel's taps and k, of a[sample][linked pixel][k] * b[tap][k][column].
struct PixelProduct {
  Window window{.rank = 1};
  Side side = Side::kOutput;  // Whether c has the convolution's output pixels or its input pixels.
  int64_t batch;
  int64_t depth;
  int64_t columns;
  int64_t a_sample_stride;
  int64_t a_depth_stride = 1;
  int64_t b_tap_stride = 0;
  int64_t b_depth_stride;
  int64_t b_column_stride;
};

// The launch's inputs are a and b.
KernelPtr make_pixel_product(const PixelProduct& product);

// c[out][tap][in] = the sum, over samples and output pixels, of dy[sample][pixel][out] * x[sample][linked pixel][in].
struct WeightProduct {
  Window window{.rank = 1};
  int64_t batch;
  int64_t outs;
  int64_t ins;
  int dy_input;  // Which of the launch's two inputs is dy.
  int64_t dy_sample_stride;
  int64_t x_sample_stride;
  int64_t x_channel_stride = 1;
};

KernelPtr make_weight_product(const WeightProduct& product);

}  // namespace traind::cpu
