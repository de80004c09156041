#pragma once

// The two passes of resizing, over rows of packed RGB. Like Pillow, each rounds its result to whole levels.

#include <cstdint>
#include <span>

namespace traind {

// The elements past the end of a row of floats that these may touch.
inline constexpr int64_t kRowSlack = 16;

// Output pixel i is the sum of `taps` input pixels from firsts[i] on, with the weights from weights[i * taps] on.
// `scratch` takes the row as floats. Where weights of zero reach past the row's end, it must hold finite values.
void resample_across(std::span<const uint8_t> row, std::span<const int32_t> firsts, const float* weights, int64_t taps,
                     float* scratch, float* out);

// The weighted sum of `rows`.
void resample_down(std::span<const float* const> rows, const float* weights, std::span<uint8_t> out);

}  // namespace traind
