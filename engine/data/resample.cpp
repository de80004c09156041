#include "engine/data/resample.h"

#include <array>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/data/resample.cpp"
#include <hwy/foreach_target.h>  // Must come before the other headers of Highway.

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace traind::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::CappedTag<float, kRowSlack> kWide;
constexpr hn::CappedTag<float, 1> kSingle;
// A pixel, and the red of the next.
constexpr hn::CappedTag<float, 4> kPixel;
constexpr int64_t kLanes = hn::MaxLanes(kWide);

// Calls body(tag, index) for whole vectors, then for each element left.
template <typename Body>
HWY_INLINE void sweep(int64_t count, Body body) {
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) body(kWide, index);
  for (; index < count; ++index) body(kSingle, index);
}

// With `Taps` of 0 the count is not known in advance.
template <int Taps>
void filter(const float* row, std::span<const int32_t> firsts, const float* weights, int64_t count, float* out) {
  const int64_t taps = Taps > 0 ? Taps : count;
  for (const int32_t first : firsts) {
    for (size_t channel = 0; channel < 3; channel += hn::MaxLanes(kPixel)) {
      const float* from = row + 3 * first + channel;
      auto sum = hn::Zero(kPixel);
      for (int64_t tap = 0; tap < taps; ++tap) {
        sum = hn::MulAdd(hn::Set(kPixel, weights[tap]), hn::LoadU(kPixel, from + 3 * tap), sum);
      }
      hn::StoreU(sum, kPixel, out + channel);
    }
    weights += taps;
    out += 3;
  }
}

void across(std::span<const uint8_t> row, std::span<const int32_t> firsts, const float* weights, int64_t taps,
            float* scratch, float* out) {
  sweep(std::ssize(row), [=](auto tag, int64_t index) HWY_ATTR {
    const hn::Rebind<uint8_t, decltype(tag)> bytes;
    const hn::Rebind<int32_t, decltype(tag)> integers;
    hn::StoreU(hn::ConvertTo(tag, hn::PromoteTo(integers, hn::LoadU(bytes, &row[index]))), tag, scratch + index);
  });
  constexpr std::array kUnrolled{filter<0>, filter<1>, filter<2>, filter<3>, filter<4>,
                                 filter<5>, filter<6>, filter<7>, filter<8>};
  kUnrolled[taps < std::ssize(kUnrolled) ? taps : 0](scratch, firsts, weights, taps, out);
  for (int64_t index = 0; index < 3 * std::ssize(firsts); index += kLanes) {
    const auto level = hn::Min(hn::ZeroIfNegative(hn::LoadU(kWide, out + index)), hn::Set(kWide, 255));
    hn::StoreU(hn::Floor(hn::Add(level, hn::Set(kWide, 0.5F))), kWide, out + index);
  }
}

void down(std::span<const float* const> rows, const float* weights, std::span<uint8_t> out) {
  sweep(std::ssize(out), [=](auto tag, int64_t index) HWY_ATTR {
    const hn::Rebind<uint8_t, decltype(tag)> bytes;
    const hn::Rebind<int32_t, decltype(tag)> integers;
    auto sum = hn::Set(tag, 0.5F);
    for (size_t tap = 0; tap < rows.size(); ++tap) {
      sum = hn::MulAdd(hn::Set(tag, weights[tap]), hn::LoadU(tag, rows[tap] + index), sum);
    }
    hn::StoreU(hn::DemoteTo(bytes, hn::ConvertTo(integers, sum)), bytes, &out[index]);
  });
}

}  // namespace
}  // namespace traind::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace traind {

HWY_EXPORT(across);
HWY_EXPORT(down);

void resample_across(std::span<const uint8_t> row, std::span<const int32_t> firsts, const float* weights, int64_t taps,
                     float* scratch, float* out) {
  HWY_DYNAMIC_DISPATCH(across)(row, firsts, weights, taps, scratch, out);
}

void resample_down(std::span<const float* const> rows, const float* weights, std::span<uint8_t> out) {
  HWY_DYNAMIC_DISPATCH(down)(rows, weights, out);
}

}  // namespace traind
#endif
