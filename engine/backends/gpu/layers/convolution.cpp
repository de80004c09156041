#include "engine/ops/convolution.h"

#include <numeric>

#include "embedded/patches.h"
#include "embedded/phases.h"
#include "engine/backends/gpu/layers/gemm.h"
#include "engine/tensor/arithmetic.h"

namespace traind::gpu {
namespace {

// A convolution's tensors as matrices, with a part for each group. A pointwise one runs on matmul's kernels.
struct Matrices {
  explicit Matrices(const Launch& launch) : conv(launch.get<Convolution>().flattened()), source(gemm_source(launch)) {
    if (conv.window.is_pointwise()) return;
    source.window(conv.window).index("inputs", conv.in_channels).index("outputs", conv.out_channels);
    source.radix("group_inputs", inputs).radix("group_outputs", outputs);
  }

  // A matrix of kernels/, whose rows are runs of `channels` neighbours.
  static Matrix gathered(std::string type, const View& view, int64_t channels) {
    return {std::move(type), matrix_vector(view.dtype, {view.layout.offset, channels})};
  }

  Matrix patches(const View& x) {
    if (conv.window.is_pointwise()) return input_pixels(x);
    source.code(embedded::patches);
    return gathered("Patches", x, inputs);
  }

  Matrix input_pixels(const View& x) const { return strided_matrix(x, inputs, conv.in_channels, 1, inputs); }
  Matrix filters(const View& weight) const { return strided_matrix(weight, filter, filter, 1, outputs * filter); }
  Matrix output_pixels(const View& y) const { return strided_matrix(y, outputs, conv.out_channels, 1, outputs); }

  Convolution conv;
  Source source;
  int64_t inputs = conv.in_channels / conv.groups;
  int64_t outputs = conv.out_channels / conv.groups;
  int64_t filter = conv.window.taps() * inputs;
  int64_t pixels = conv.batch * conv.window.output_pixels();
};

// The distance between the taps that reach one phase of the stride.
int64_t tap_step(const WindowAxis& axis) { return axis.stride / std::gcd(axis.stride, axis.dilation); }

// The inverse of the dilation modulo the stride, once both are divided by their common factor.
int64_t dilation_inverse(const WindowAxis& axis) {
  const int64_t common = std::gcd(axis.stride, axis.dilation);
  int64_t inverse = 1;
  while ((inverse * axis.dilation - common) % axis.stride != 0) ++inverse;
  return inverse;
}

}  // namespace

Product conv_product(const Launch& launch) {
  Matrices m(launch);
  const Matrix patches = m.patches(launch.inputs[0]);
  return {.source = m.source,
          .rows = m.pixels,
          .columns = m.outputs,
          .depth = m.filter,
          .parts = m.conv.groups,
          .left = {patches, true},
          .right = {m.filters(launch.inputs[1]), true},
          .result = m.output_pixels(launch.outputs[0])};
}

Product conv_weight_gradient_product(const Launch& launch) {
  Matrices m(launch);
  const Matrix patches = m.patches(launch.inputs[0]);
  return {.source = m.source,
          .rows = m.outputs,
          .columns = m.filter,
          .depth = m.pixels,
          .parts = m.conv.groups,
          .left = {m.output_pixels(launch.inputs[1]), false},
          .right = {patches, false},
          .result = m.filters(launch.outputs[0]),
          .left_input = 1};
}

Product conv_input_gradient_product(const Launch& launch) {
  Matrices m(launch);
  const Window& window = m.conv.window;
  if (window.is_pointwise()) {
    return {.source = m.source,
            .rows = m.pixels,
            .columns = m.inputs,
            .depth = m.outputs,
            .parts = m.conv.groups,
            .left = {m.output_pixels(launch.inputs[0]), true},
            .right = {m.filters(launch.inputs[1]), false},
            .result = m.input_pixels(launch.outputs[0])};
  }
  const Box pixels = box_of(window, [](const WindowAxis& a) { return ceil_div(a.input, a.stride); });
  const Box taps = box_of(window, [](const WindowAxis& a) { return ceil_div(a.kernel, tap_step(a)); });
  m.source.box("TapStep", box_of(window, tap_step)).box("DilationInverse", box_of(window, dilation_inverse));
  m.source.image("phase_pixels", window.rank, pixels);
  return {.source = m.source.code(embedded::phases),
          .rows = m.conv.batch * volume(pixels),
          .columns = m.inputs,
          .depth = volume(taps) * m.outputs,
          .parts = m.conv.groups * volume(box_of(window, &WindowAxis::stride)),
          .left = {Matrices::gathered("PhaseReaders", launch.inputs[0], m.outputs), true},
          .right = {Matrices::gathered("PhaseWeights", launch.inputs[1], m.inputs), false},
          .result = Matrices::gathered("PhaseInputs", launch.outputs[0], m.inputs),
          .depth_of_part = "Phase(part).depth(sizes)"};
}

}  // namespace traind::gpu
