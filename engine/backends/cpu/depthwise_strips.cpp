#include "engine/backends/cpu/depthwise_strips.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/backends/cpu/depthwise_strips.cpp"
#include <hwy/foreach_target.h>  // Must come before the other headers of Highway.

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace traind::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kTag;
constexpr int64_t kLanes = hn::MaxLanes(kTag);
using Vector = hn::Vec<decltype(kTag)>;

template <int Taps, int Step, int Width>
struct Strip {
  static_assert(Step == 1 || (Step == 2 && Taps % 2 == 1));
  static constexpr int kSpan = (Width - 1) * Step + Taps;

  // Calls body(pixels, offset from the sources, weights) for each vector of channels of each strip.
  template <typename Body>
  static HWY_INLINE void for_each_vector(Strips& strips, Body body) {
    const int64_t channels = strips.channels;
    Lookahead next_sources = strips.next_sources;
    Lookahead next_pixels = strips.next_pixels;
    for (int64_t strip = 0; strip < strips.count; ++strip) {
      float* pixels = strips.pixels + strip * Width * strips.pixel_stride;
      float* weights = strips.weights;
      for (int64_t first = 0; first < channels; first += kLanes, weights += strips.vector_stride) {
        const int64_t channel = std::min(first, channels - kLanes);
        next_sources.advance();
        next_pixels.advance();
        body(pixels + channel, strip * Width * Step * channels + channel, weights);
      }
    }
    strips.next_sources = next_sources;
    strips.next_pixels = next_pixels;
  }

  static void convolve(Strips& strips) {
    const Strips s = strips;  // A copy, which the stores cannot alias.
    for_each_vector(strips, [&](float* pixels, int64_t offset, const float* weights) HWY_ATTR {
      Vector sums[Width];
      for (Vector& sum : sums) sum = hn::Zero(kTag);
      for (int64_t row = 0; row < s.rows; ++row) {
        const float* const* sources = s.sources + row * kSpan;
        // Tap by tap, so that no sum waits for itself. Taps a step apart share all sources but one, in registers.
#pragma GCC unroll 8
        for (int turn = 0; turn < Taps; ++turn) {
          const int tap = turn * Step % Taps;
          const Vector weight = hn::Load(kTag, weights + s.row_starts[row] + tap * s.tap_stride);
#pragma GCC unroll 8
          for (int pixel = 0; pixel < Width; ++pixel) {
            sums[pixel] = hn::MulAdd(hn::LoadU(kTag, sources[pixel * Step + tap] + offset), weight, sums[pixel]);
          }
        }
      }
      for (int pixel = 0; pixel < Width; ++pixel) hn::StoreU(sums[pixel], kTag, pixels + pixel * s.pixel_stride);
    });
  }

  static void correlate(Strips& strips) {
    const Strips s = strips;
    for_each_vector(strips, [&](const float* pixels, int64_t offset, float* weights) HWY_ATTR {
      Vector gradients[Width];
      for (int pixel = 0; pixel < Width; ++pixel) gradients[pixel] = hn::LoadU(kTag, pixels + pixel * s.pixel_stride);
      for (int64_t row = 0; row < s.rows; ++row) {
        Vector sums[Taps];
        for (Vector& sum : sums) sum = hn::Zero(kTag);
#pragma GCC unroll 32
        for (int at = 0; at < kSpan; ++at) {
          const Vector source = hn::LoadU(kTag, s.sources[row * kSpan + at] + offset);
#pragma GCC unroll 8
          for (int pixel = 0; pixel < Width; ++pixel) {
            const int tap = at - pixel * Step;
            if (tap >= 0 && tap < Taps) sums[tap] = hn::MulAdd(source, gradients[pixel], sums[tap]);
          }
        }
        float* totals = weights + s.row_starts[row];
        for (int tap = 0; tap < Taps; ++tap, totals += kLanes) {
          hn::Store(hn::Add(hn::Load(kTag, totals), sums[tap]), kTag, totals);
        }
      }
    });
  }
};

template <int Taps, int Step, size_t Index = 0>
StripKernel of_width(int width) {
  if constexpr (Index == kStripWidths.size()) {
    return {};
  } else {
    using Chosen = Strip<Taps, Step, kStripWidths[Index]>;
    if (width != kStripWidths[Index]) return of_width<Taps, Step, Index + 1>(width);
    // Windows of one and two taps are only the phases of a strided input gradient.
    if constexpr (Taps < 3) return {Chosen::convolve, nullptr};
    if constexpr (Taps >= 3) return {Chosen::convolve, Chosen::correlate};
  }
}

StripKernel find(int64_t taps, int64_t step, int width) {
  if (step == 1 && taps == 1) return of_width<1, 1>(width);
  if (step == 1 && taps == 2) return of_width<2, 1>(width);
  if (step == 1 && taps == 3) return of_width<3, 1>(width);
  if (step == 1 && taps == 5) return of_width<5, 1>(width);
  if (step == 1 && taps == 7) return of_width<7, 1>(width);
  if (step == 2 && taps == 3) return of_width<3, 2>(width);
  if (step == 2 && taps == 5) return of_width<5, 2>(width);
  return {};
}

}  // namespace

StripKernels target_strip_kernels() { return {kLanes, find}; }

}  // namespace traind::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace traind::cpu {

HWY_EXPORT(target_strip_kernels);

StripKernels strip_kernels() { return HWY_DYNAMIC_DISPATCH(target_strip_kernels)(); }

}  // namespace traind::cpu
#endif
