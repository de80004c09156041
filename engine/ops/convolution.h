#pragma once

#include "engine/graph/graph.h"
#include "engine/ops/window.h"

namespace traind {

// The attributes of all three passes.
struct Convolution {
  Window window;
  int64_t batch;
  int64_t in_channels;
  int64_t out_channels;
  int64_t groups;

  Shape input_shape() const { return window.shape(batch, &WindowAxis::input, in_channels); }
  Shape weight_shape() const { return window.shape(out_channels, &WindowAxis::kernel, in_channels / groups); }
  Shape output_shape() const { return window.shape(batch, &WindowAxis::output, out_channels); }

  // An equivalent convolution on the same memory. A pointwise one has a sample for each pixel: a plain matrix product.
  Convolution flattened() const {
    if (!window.is_pointwise()) return *this;
    return {{.rank = 1}, batch * window.input_pixels(), in_channels, out_channels, groups};
  }
};

extern const OpDef kConv;                // x, weight -> y
extern const OpDef kConvInputGradient;   // dy, weight -> dx
extern const OpDef kConvWeightGradient;  // x, dy -> dweight

struct ConvOptions {
  PerAxis stride = 1;
  PerAxis padding = 0;
  PerAxis dilation = 1;
  int64_t groups = 1;
};

// Cross-correlation over 1 to 3 axes. `x` is N,[[D,]H,]W,C and `weight` is out,[[D,]H,]W,C/groups.
Value conv(Value x, Value weight, const ConvOptions& options = {});

// The transpose of a convolution whose stride is its kernel, which multiplies each extent by the kernel's.
// `weight` is C,[[D,]H,]W,out.
Value upsampling_conv(Value x, Value weight);

}  // namespace traind
