#pragma once

#include <optional>

#include "engine/backends/cpu/kernels.h"
#include "engine/ops/convolution.h"

namespace traind::cpu {

// Any pass of a convolution with one group, as matrix products over its taps.
KernelPtr make_direct_conv(const Launch& launch);

// The outputs of a Winograd tile along the depth, where 1 is the direct sum, and along the other two axes.
struct WinogradTile {
  int depth;  // 1, 2 or 4.
  int side;   // 2 or 4.

  bool operator==(const WinogradTile&) const = default;
};

// The tile sizes, from the least rounding error to the fewest multiplications.
constexpr auto kWinogradTiles = std::to_array<WinogradTile>({{1, 2}, {2, 2}, {1, 4}, {2, 4}, {4, 4}});

// Any pass of a 3x3 or 3x3x3 convolution with one group, and no stride or dilation.
KernelPtr make_winograd_conv(const Launch& launch, WinogradTile tile);

// The tile that is fastest for a pass, if there is one that beats the direct kernel.
std::optional<WinogradTile> best_winograd_tile(const Launch& launch);

// Any pass of any convolution.
KernelPtr make_onednn_conv(const Launch& launch);

// Whether oneDNN is faster than our kernels for the launch, or has the only kernel for it.
bool prefers_onednn(const Launch& launch);

}  // namespace traind::cpu
