// Which kernel runs a product. The choice is a rule on the shape, never a timing, so that a job's bits do not depend on
// the machine's load. bench/convolution.cpp measures every side of it.

#include "engine/backends/cpu/products/convolutions.h"

#include "engine/backends/cpu/products/direct.h"

namespace traind::cpu {

bool prefers_onednn(const Launch& launch) {
  const auto& conv = launch.get<Convolution>();
  // The gradient of an input image has too few channels to fill our vectors.
  const bool makes_photo = launch.op == &kConvInputGradient && conv.in_channels <= 4 && conv.window.rank == 2;
  return conv.groups != 1 || (makes_photo && !conv.window.is_pointwise());
}

KernelPtr make_convolution(const Launch& launch) {
  if (prefers_onednn(launch)) return make_onednn_conv(launch);
  const std::optional<WinogradTile> tile = best_winograd_tile(launch);
  return tile ? make_winograd_conv(launch, *tile) : make_direct_conv(launch);
}

KernelPtr make_direct_conv(const Launch& launch) {
  const auto [window, batch, ins, outs, groups] = launch.get<Convolution>().flattened();
  const int64_t x_stride = window.input_pixels() * ins;
  const int64_t y_stride = window.output_pixels() * outs;
  if (launch.op == &kConvWeightGradient) {
    return make_weight_product({.window = window,
                                .batch = batch,
                                .outs = outs,
                                .ins = ins,
                                .dy_input = 1,
                                .dy_sample_stride = y_stride,
                                .x_sample_stride = x_stride});
  }
  const bool forward = launch.op == &kConv;
  return make_pixel_product({.window = window,
                             .side = forward ? Side::kOutput : Side::kInput,
                             .batch = batch,
                             .depth = forward ? ins : outs,
                             .columns = forward ? outs : ins,
                             .a_sample_stride = forward ? x_stride : y_stride,
                             .b_tap_stride = ins,
                             .b_depth_stride = forward ? 1 : window.taps() * ins,
                             .b_column_stride = forward ? window.taps() * ins : 1});
}

KernelPtr make_matmul(const Launch& launch) {
  const Layout& a = launch.inputs[0].layout;
  const Layout& b = launch.inputs[1].layout;
  if (a.strides[0] == 1 && a.strides[1] != 1) {
    return make_weight_product({.batch = a.shape[1],
                                .outs = a.shape[0],
                                .ins = b.shape[1],
                                .dy_input = 0,
                                .dy_sample_stride = a.strides[1],
                                .x_sample_stride = b.strides[0],
                                .x_channel_stride = b.strides[1]});
  }
  return make_pixel_product({.batch = a.shape[0],
                             .depth = a.shape[1],
                             .columns = b.shape[1],
                             .a_sample_stride = a.strides[0],
                             .a_depth_stride = a.strides[1],
                             .b_depth_stride = b.strides[0],
                             .b_column_stride = b.strides[1]});
}

}  // namespace traind::cpu
