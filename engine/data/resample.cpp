#include "engine/data/resample.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/data/resample.cpp"
#include <hwy/foreach_target.h>  // Must come before the other headers of Highway.

#include <hwy/highway.h>

#include "engine/data/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace traind::HWY_NAMESPACE {
namespace {

#if HWY_TARGET == HWY_SCALAR

uint8_t level_of(int32_t sum, int precision) { return std::clamp((sum + (1 << (precision - 1))) >> precision, 0, 255); }

void arrange(const Filter& /*filter*/, std::vector<int32_t>& /*offsets*/, std::vector<int32_t>& /*pairs*/) {}

void across(const Filter& filter, const int32_t* /*offsets*/, const int32_t* /*pairs*/, const uint8_t* row,
            uint8_t* out) {
  for (int64_t output = 0; output < filter.outputs(); ++output) {
    for (int channel = 0; channel < 3; ++channel) {
      int32_t sum = 0;
      for (int32_t tap = 0; tap < filter.counts[output]; ++tap) {
        sum += filter.weights[output * filter.taps + tap] * row[3 * (filter.firsts[output] + tap) + channel];
      }
      *out++ = level_of(sum, filter.precision);
    }
  }
}

void down(const int16_t* weights, int64_t taps, int precision, const uint8_t* const* rows, int64_t bytes,
          uint8_t* out) {
  for (int64_t index = 0; index < bytes; ++index) {
    int32_t sum = 0;
    for (int64_t tap = 0; tap < taps; ++tap) sum += weights[tap] * rows[tap][index];
    out[index] = level_of(sum, precision);
  }
}

#else

using namespace simd;

// A block of sums holds one pixel, so that four such vectors narrow to one of bytes.
constexpr int64_t kSums = 4;
constexpr int64_t kGroup = kSums * kBlocks;
using Sums = std::array<I32, kSums>;

HWY_INLINE Sums halves(int precision) {
  const I32 half = hn::Set(kI32, 1 << (precision - 1));
  return {half, half, half, half};
}

HWY_INLINE U8 levels_of(const Sums& sums, int precision) {
  return pack(pack(hn::ShiftRightSame(sums[0], precision), hn::ShiftRightSame(sums[1], precision)),
              pack(hn::ShiftRightSame(sums[2], precision), hn::ShiftRightSame(sums[3], precision)));
}

// By group of pixels, pair of taps, vector of sums and block. Each pair fills its block.
void arrange(const Filter& filter, std::vector<int32_t>& offsets, std::vector<int32_t>& pairs) {
  constexpr int64_t kLanes = 4;
  const int64_t count = filter.taps / 2;
  offsets.resize((filter.outputs() + kGroup - 1) / kGroup * kGroup);
  pairs.resize(offsets.size() * count * kLanes);
  for (int64_t output = 0; output < filter.outputs(); ++output) {
    offsets[output] = 3 * filter.firsts[output];
    const int64_t place = output % kSums * kBlocks + output % kGroup / kSums;
    for (int64_t pair = 0; pair < count; ++pair) {
      int32_t both = 0;
      std::memcpy(&both, &filter.weights[output * filter.taps + 2 * pair], sizeof both);
      std::fill_n(&pairs[((output / kGroup * count + pair) * kGroup + place) * kLanes], kLanes, both);
    }
  }
}

// With `Pairs` of 0 their number is not known in advance.
template <int Pairs>
void across_pairs(const Filter& filter, const int32_t* offsets, const int32_t* pairs, const uint8_t* row,
                  uint8_t* out) {
  // These widen the reds, greens and blues of two pixels. An index of 128 gives a zero.
  alignas(16) static constexpr uint8_t kFirstTwo[]{0, 128, 3, 128, 1, 128, 4, 128, 2, 128, 5, 128, 128, 128, 128, 128};
  alignas(16) static constexpr uint8_t kNextTwo[]{6, 128, 9, 128, 7, 128, 10, 128, 8, 128, 11, 128, 128, 128, 128, 128};
  alignas(16) static constexpr uint8_t kCompact[]{0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 0, 0, 0, 0};
  const U8 first_two = hn::LoadDup128(kU8, kFirstTwo);
  const U8 next_two = hn::LoadDup128(kU8, kNextTwo);
  const U8 compact = hn::LoadDup128(kU8, kCompact);
  const int64_t count = Pairs > 0 ? Pairs : filter.taps / 2;
  const int precision = filter.precision;

  for (const int32_t* end = offsets + filter.outputs(); offsets < end; offsets += kGroup, out += 3 * kGroup) {
    Sums sums = halves(precision);
    for (int64_t pair = 0; pair < count; pair += 2) {
#pragma GCC unroll 4
      for (int64_t sum = 0; sum < kSums; ++sum) {
        const U8 pixels = load_blocks([&](int block) { return row + offsets[sum + kSums * block] + 6 * pair; });
        const auto add = [&](U8 picks, int64_t index) HWY_ATTR {
          const I16 weights = hn::BitCast(kI16, hn::LoadU(kI32, pairs + (index * kSums + sum) * hn::Lanes(kI32)));
          const I16 values = hn::BitCast(kI16, hn::TableLookupBytesOr0(pixels, picks));
          sums[sum] = hn::Add(sums[sum], multiply_pairs(values, weights));
        };
        add(first_two, pair);
        if (pair + 1 < count) add(next_two, pair + 1);
      }
    }
    pairs += count * kSums * hn::Lanes(kI32);
    store_blocks(hn::TableLookupBytes(levels_of(sums, precision), compact), out, 3 * kSums);
  }
}

void across(const Filter& filter, const int32_t* offsets, const int32_t* pairs, const uint8_t* row, uint8_t* out) {
  constexpr std::array kUnrolled{across_pairs<0>, across_pairs<1>, across_pairs<2>, across_pairs<3>, across_pairs<4>};
  kUnrolled[filter.taps / 2 < std::ssize(kUnrolled) ? filter.taps / 2 : 0](filter, offsets, pairs, row, out);
}

template <int Taps>
void down_taps(const int16_t* HWY_RESTRICT weights, int64_t taps, int precision,
               const uint8_t* const* HWY_RESTRICT rows, int64_t bytes, uint8_t* HWY_RESTRICT out) {
  const U8 zero = hn::Zero(kU8);
  for (int64_t index = 0; index < bytes; index += kVectorBytes) {
    Sums sums = halves(precision);
    for (int64_t tap = 0; tap < (Taps > 0 ? Taps : taps); tap += 2) {
      const I16 both = alternate(weights[tap], weights[tap + 1]);
      const auto add = [&](I32& sum, U8 values)
                           HWY_ATTR { sum = hn::Add(sum, multiply_pairs(hn::BitCast(kI16, values), both)); };
      const U8 upper_row = hn::LoadU(kU8, rows[tap] + index);
      const U8 lower_row = hn::LoadU(kU8, rows[tap + 1] + index);
      const U8 left = hn::InterleaveLower(kU8, upper_row, lower_row);
      const U8 right = hn::InterleaveUpper(kU8, upper_row, lower_row);
      add(sums[0], hn::InterleaveLower(kU8, left, zero));
      add(sums[1], hn::InterleaveUpper(kU8, left, zero));
      add(sums[2], hn::InterleaveLower(kU8, right, zero));
      add(sums[3], hn::InterleaveUpper(kU8, right, zero));
    }
    hn::StoreU(levels_of(sums, precision), kU8, out + index);
  }
}

void down(const int16_t* weights, int64_t taps, int precision, const uint8_t* const* rows, int64_t bytes,
          uint8_t* out) {
  constexpr std::array kUnrolled{down_taps<0>, down_taps<2>, down_taps<4>};
  kUnrolled[taps / 2 < std::ssize(kUnrolled) ? taps / 2 : 0](weights, taps, precision, rows, bytes, out);
}

#endif

}  // namespace
}  // namespace traind::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace traind {
namespace {

// With more, a sum of bytes times weights could leave 32 bits.
constexpr int kMostPrecision = 22;

double kernel(Interpolation interpolation, double x) {
  x = std::abs(x);
  if (interpolation == Interpolation::kBilinear) return std::max(1 - x, 0.0);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? ((2.5 - 0.5 * x) * x - 4) * x + 2 : 0;
}

// Several times quicker than std::lround. The offset makes truncation round down.
int64_t nearest(double value) {
  constexpr int64_t kOffset = 1 << 24;
  return static_cast<int64_t>(value + (kOffset + 0.5)) - kOffset;
}

}  // namespace

HWY_EXPORT(arrange);
HWY_EXPORT(across);
HWY_EXPORT(down);

Filter::Filter(Interpolation interpolation, Interval crop, int64_t inputs, int64_t outputs)
    : firsts(outputs), counts(outputs) {
  const double scale = crop.length / outputs;
  const double spread = std::max(scale, 1.0);
  const double support = spread * (interpolation == Interpolation::kBilinear ? 1 : 2);
  const auto centre = [&](int64_t output) { return crop.start + (output + 0.5) * scale; };
  for (int64_t output = 0; output < outputs; ++output) {
    const int64_t first = std::clamp<int64_t>(nearest(centre(output) - support), 0, inputs - 1);
    if (output == 0) begin = first;
    end = std::clamp<int64_t>(nearest(centre(output) + support), first + 1, inputs);
    firsts[output] = first - begin;
    counts[output] = end - first;
  }
  taps = (std::ranges::max(counts) + 1) / 2 * 2;

  std::vector<float> exact(outputs * taps);
  const double step = 1 / spread;
  float largest = 0;
  for (int64_t output = 0; output < outputs; ++output) {
    const std::span own(&exact[output * taps], counts[output]);
    const double start = begin + firsts[output] + 0.5 - centre(output);
    float total = 0;
    for (int64_t tap = 0; tap < std::ssize(own); ++tap) total += own[tap] = kernel(interpolation, (start + tap) * step);
    for (float& weight : own) largest = std::max(largest, weight /= total);
  }

  // Small weights get more bits. Rounding the running sum makes them add up exactly, so that a flat area stays as it
  // is.
  precision = kMostPrecision;
  while (largest * (1 << precision) > INT16_MAX - 2) --precision;
  weights.resize(exact.size());
  for (int64_t output = 0; output < outputs; ++output) {
    double sum = 0;
    int64_t given = 0;
    for (int64_t tap = 0; tap < counts[output]; ++tap) {
      sum += exact[output * taps + tap];
      const int64_t due = tap + 1 == counts[output] ? 1 << precision : nearest(sum * (1 << precision));
      weights[output * taps + tap] = due - given;
      given = due;
    }
  }
}

void Filter::reverse_outputs() {
  std::ranges::reverse(firsts);
  std::ranges::reverse(counts);
  for (int64_t low = 0, high = outputs() - 1; low < high; ++low, --high) {
    std::swap_ranges(&weights[low * taps], &weights[(low + 1) * taps], &weights[high * taps]);
  }
}

RowResampler::RowResampler(const Filter& filter)
    : filter_(filter), padded_row_(3 * (filter.end - filter.begin + filter.taps) + kRowSlack) {
  HWY_DYNAMIC_DISPATCH(arrange)(filter, offsets_, weight_pairs_);
}

void RowResampler::resample(std::span<const uint8_t> row, uint8_t* out) {
  std::ranges::copy(row, padded_row_.begin());
  HWY_DYNAMIC_DISPATCH(across)(filter_, offsets_.data(), weight_pairs_.data(), padded_row_.data(), out);
}

void resample_down(const Filter& filter, int64_t output, const uint8_t* const* rows, int64_t bytes, uint8_t* out) {
  const int64_t taps = (filter.counts[output] + 1) / 2 * 2;
  HWY_DYNAMIC_DISPATCH(down)(&filter.weights[output * filter.taps], taps, filter.precision, rows, bytes, out);
}

}  // namespace traind
#endif
