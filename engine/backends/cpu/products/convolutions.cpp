#include "engine/backends/cpu/products/convolutions.h"

#include "engine/ops/convolution.h"

namespace traind::cpu {

// The choice is a rule on the shape, never a timing, so that a job's bits do not depend on the machine's load.
// bench/convolution.cpp measures both sides of it.
KernelPtr make_convolution(const Launch& launch) {
  const auto& conv = launch.get<Convolution>();
  if (conv.groups != 1) return make_onednn_conv(launch);
  if (launch.op == &kConvWeightGradient) return make_gemm_conv_weight_gradient(launch);
  // Our forward and input passes fill a tile with one pixel of several samples.
  if (conv.batch < 4 && !conv.window.is_pointwise()) return make_onednn_conv(launch);
  return launch.op == &kConv ? make_gemm_conv(launch) : make_gemm_conv_input_gradient(launch);
}

}  // namespace traind::cpu
