#pragma once

#include "engine/backends/cpu/kernels.h"

namespace traind::cpu {

// Our own passes of a convolution with one group.
KernelPtr make_gemm_conv(const Launch& launch);
KernelPtr make_gemm_conv_input_gradient(const Launch& launch);
KernelPtr make_gemm_conv_weight_gradient(const Launch& launch);

// Any pass of any convolution.
KernelPtr make_onednn_conv(const Launch& launch);

}  // namespace traind::cpu
