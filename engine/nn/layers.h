#pragma once

// Layers have PyTorch's parameter names and mathematics, and take channels-last input.

#include "engine/nn/scope.h"
#include "engine/ops/reduction.h"
#include "engine/ops/window.h"

namespace traind {

// How a convolution's weight is initialised.
enum class WeightInit {
  kHeFanOut,  // He's normal distribution, with a bias of zero.
  kHeFanIn,
  kPyTorch,      // Weight and bias are uniform within 1 / sqrt(fan-in).
  kSmallNormal,  // A deviation of 0.02, with a bias of zero.
};

struct ConvLayer {
  int64_t out;
  PerAxis kernel;  // Must be odd. The padding keeps the size, apart from the stride.
  PerAxis stride = 1;
  int64_t groups = 1;
  bool bias = false;
  WeightInit init = WeightInit::kHeFanOut;
};

Value conv(const Scope& scope, Value x, const ConvLayer& layer);

// A transposed convolution with a bias, and `factor` as its kernel and stride.
Value upsampling_conv(const Scope& scope, Value x, int64_t out, const PerAxis& factor);

// A convolution with a bias, and `patch` as its kernel and stride: N,H,W,C to N,patches,out.
Value patch_embedding(const Scope& scope, Value x, int64_t out, int64_t patch);
// The same, to N,H/patch,W/patch,out. Rows and columns that fill no patch are left out.
Value patch_conv(const Scope& scope, Value x, int64_t out, int64_t patch, WeightInit init);

// [..., in] to [..., out]. It is initialised as in PyTorch or, given `weight`, from that and with a bias of zero.
Value linear(const Scope& scope, Value x, int64_t out);
Value linear(const Scope& scope, Value x, int64_t out, const Initializer& weight);

// Training normalises by the batch and updates the running statistics, which evaluation and frozen norms use.
Value batch_norm(const Scope& scope, Value x, double initial_scale = 1);
// A batch norm that is given the batch moments of `x`, so that several norms can share them.
Value batch_norm(const Scope& scope, Value x, const Moments& shared);

// Normalises each channel of each sample.
Value instance_norm(const Scope& scope, Value x);

// Normalises over the last axis.
Value layer_norm(const Scope& scope, Value x, double epsilon);

}  // namespace traind
