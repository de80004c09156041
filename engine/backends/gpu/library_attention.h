#pragma once

// Which attention launches go to cuDNN. It is apart from the CUDA module, as plans count kernels without that.

#include <algorithm>

#include "engine/ops/attention.h"
#include "engine/passes/program.h"
#include "engine/tensor/arithmetic.h"

namespace traind::gpu {

// False for any op but attention and its gradient.
inline bool cudnn_takes_attention(const Launch& launch) {
  enum Input { kQ, kK, kV, kY, kLogSums };
  if (launch.op != &kAttention && launch.op != &kAttentionGradient) return false;
  // The graphs that we give it have no bias and no mask.
  if (launch.get<AttentionAttributes>().causal || attention_bias_input(*launch.op, launch.inputs.size())) return false;

  // Fused attention reads and writes 16 bytes at a time.
  const auto is_vectorized = [](const View& view) {
    const auto& [shape, strides, offset] = view.layout;
    const auto is_whole = [](int64_t stride) { return stride > 0 && stride % 8 == 0; };
    return size_of(view.dtype) == 2 && offset % 8 == 0 && shape[3] % 8 == 0 && strides[3] == 1 &&
           std::all_of(strides.begin(), strides.end() - 1, is_whole);
  };
  for (size_t index = 0; index < launch.inputs.size(); ++index) {
    const View& view = launch.inputs[index];
    if (index == kLogSums ? !view.layout.is_dense() || view.layout.offset % 4 != 0 : !is_vectorized(view)) return false;
  }
  const Shape& keys = launch.inputs[kK].layout.shape;
  if (launch.op == &kAttentionGradient) {
    // For these shapes cuDNN's gradient is reported to be NaN once all of a query's scores are below about -89, which
    // training can reach long after the tuner has passed the kernel: NVIDIA/cudnn-frontend#1072 and #628.
    if (launch.inputs[kQ].layout.shape[1] == 1 || keys[1] % 128 == 64) return false;
    if (!std::ranges::all_of(launch.outputs, is_vectorized)) return false;
    // To be deterministic it keeps the scores' gradients in memory, in whole tiles, and they grow with the square of
    // the tokens. Our kernels keep none.
    constexpr int64_t kMostScoreBytes = 16 << 20;
    const Shape scores{keys[0], keys[2], round_up(launch.inputs[kQ].layout.shape[1], 128), round_up(keys[1], 128)};
    if (scores.count() * size_of(launch.inputs[kQ].dtype) > kMostScoreBytes) return false;
  }
  return keys[1] > 1 && keys[3] <= 128;
}

}  // namespace traind::gpu
