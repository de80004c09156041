#include "engine/data/resample.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <type_traits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/data/resample.cpp"
#include <hwy/foreach_target.h>  // Must come before the other headers of Highway.

#include <hwy/highway.h>

#include "engine/data/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace traind::HWY_NAMESPACE {
namespace {

#if HWY_TARGET == HWY_SCALAR

// `value_of` gives the input for a tap.
template <typename ValueOf>
uint8_t level_of(const Filter& filter, int64_t output, ValueOf value_of) {
  const auto sum = [&](const auto& weights, auto total) {
    for (int32_t tap = 0; tap < filter.counts[output]; ++tap)
      total += weights[output * filter.taps + tap] * value_of(tap);
    return static_cast<int32_t>(total);
  };
  return std::clamp(filter.fixed_weights.empty()
                        ? sum(filter.weights, 0.5F)
                        : sum(filter.fixed_weights, 1 << (filter.precision - 1)) >> filter.precision,
                    0, 255);
}

void arrange(const Filter& /*filter*/, std::vector<int32_t>& /*offsets*/, std::vector<int32_t>& /*words*/) {}

void across(const Filter& filter, const int32_t* /*offsets*/, const int32_t* /*words*/, const uint8_t* row,
            uint8_t* out) {
  for (int64_t output = 0; output < filter.outputs(); ++output) {
    for (int channel = 0; channel < 3; ++channel) {
      *out++ = level_of(filter, output, [&](int32_t tap) { return row[3 * (filter.firsts[output] + tap) + channel]; });
    }
  }
}

void down(const Filter& filter, int64_t output, const uint8_t* const* rows, int64_t bytes, uint8_t* out) {
  for (int64_t index = 0; index < bytes; ++index) {
    out[index] = level_of(filter, output, [&](int32_t tap) { return rows[tap][index]; });
  }
}

#else

using namespace simd;

constexpr hn::RebindToFloat<decltype(kI32)> kF32;

// Across, a block of sums holds one pixel, so that four such vectors narrow to one of bytes.
constexpr int64_t kSums = 4;
constexpr int64_t kGroup = kSums * kBlocks;
// The taps whose pixels one load of a block brings.
constexpr int64_t kTapsPerLoad = 4;
// As an index of a byte, this gives a zero.
constexpr uint8_t kZero = 128;

// The two kinds of arithmetic. A word of 32 bits has the weights of kTaps taps, and a lane of `values` their inputs.
struct FixedPoint {
  using Sum = I32;
  static constexpr int64_t kTaps = 2;

  HWY_INLINE Sum half() const { return hn::Set(kI32, 1 << (precision - 1)); }
  HWY_INLINE static Sum add(Sum sum, U8 values, I32 words) {
    return hn::Add(sum, multiply_pairs(hn::BitCast(kI16, values), hn::BitCast(kI16, words)));
  }
  HWY_INLINE I32 whole_part(Sum sum) const { return hn::ShiftRightSame(sum, precision); }

  int precision;
};

struct FloatingPoint {
  using Sum = hn::Vec<decltype(kF32)>;
  static constexpr int64_t kTaps = 1;

  HWY_INLINE static Sum half() { return hn::Set(kF32, 0.5F); }
  HWY_INLINE static Sum add(Sum sum, U8 values, I32 words) {
    return hn::MulAdd(hn::BitCast(kF32, words), hn::ConvertTo(kF32, hn::BitCast(kI32, values)), sum);
  }
  HWY_INLINE static I32 whole_part(Sum sum) { return hn::ConvertTo(kI32, sum); }
};

template <typename Math>
HWY_INLINE U8 levels_of(Math math, const std::array<typename Math::Sum, kSums>& sums) {
  return pack(pack(math.whole_part(sums[0]), math.whole_part(sums[1])),
              pack(math.whole_part(sums[2]), math.whole_part(sums[3])));
}

HWY_INLINE int32_t word_at(const void* weights, int64_t index) {
  int32_t word = 0;
  std::memcpy(&word, static_cast<const std::byte*>(weights) + index * sizeof word, sizeof word);
  return word;
}

// By group of pixels, word, vector of sums and block. Each word fills its block.
void arrange(const Filter& filter, std::vector<int32_t>& offsets, std::vector<int32_t>& words) {
  constexpr int64_t kLanes = 4;
  const bool is_fixed = !filter.fixed_weights.empty();
  const void* const weights = is_fixed ? static_cast<const void*>(filter.fixed_weights.data()) : filter.weights.data();
  const int64_t count = is_fixed ? filter.taps / FixedPoint::kTaps : filter.taps;
  offsets.resize((filter.outputs() + kGroup - 1) / kGroup * kGroup);
  words.resize(offsets.size() * count * kLanes);
  for (int64_t output = 0; output < filter.outputs(); ++output) {
    offsets[output] = 3 * filter.firsts[output];
    const int64_t place = output % kSums * kBlocks + output % kGroup / kSums;
    for (int64_t word = 0; word < count; ++word) {
      std::fill_n(&words[((output / kGroup * count + word) * kGroup + place) * kLanes], kLanes,
                  word_at(weights, output * count + word));
    }
  }
}

// For each word of a load, the bytes that widen its taps' reds, greens and blues into three lanes.
template <int64_t Taps>
constexpr auto kPicks = [] {
  std::array<std::array<uint8_t, 16>, kTapsPerLoad / Taps> picks{};
  for (auto& own : picks) own.fill(kZero);
  for (int64_t tap = 0; tap < kTapsPerLoad; ++tap) {
    for (int channel = 0; channel < 3; ++channel) picks[tap / Taps][4 * channel + 2 * (tap % Taps)] = 3 * tap + channel;
  }
  return picks;
}();

// With `Taps` of 0 their number is not known in advance.
template <typename Math, int Taps>
void across_taps(Math math, const Filter& filter, const int32_t* offsets, const int32_t* words, const uint8_t* row,
                 uint8_t* out) {
  alignas(16) static constexpr uint8_t kCompact[]{0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 0, 0, 0, 0};
  const U8 compact = hn::LoadDup128(kU8, kCompact);
  std::array<U8, kTapsPerLoad / Math::kTaps> picks;
  for (size_t word = 0; word < picks.size(); ++word)
    picks[word] = hn::LoadDup128(kU8, kPicks<Math::kTaps>[word].data());
  const int64_t taps = Taps > 0 ? Taps : filter.taps;
  constexpr bool kIsFloat = std::is_same_v<Math, FloatingPoint>;

  for (const int32_t* end = offsets + filter.outputs(); offsets < end; offsets += kGroup, out += 3 * kGroup) {
    std::array<typename Math::Sum, kSums> sums;
    sums.fill(kIsFloat ? hn::Zero(hn::DFromV<typename Math::Sum>()) : math.half());
    for (int64_t first = 0; first < taps; first += kTapsPerLoad) {
#pragma GCC unroll 4
      for (int64_t sum = 0; sum < kSums; ++sum) {
        const U8 pixels = load_blocks([&](int block) { return row + offsets[sum + kSums * block] + 3 * first; });
#pragma GCC unroll 4
        for (int64_t word = 0; word < std::ssize(picks); ++word) {
          if (first + word * Math::kTaps >= taps) break;
          const int32_t* own = words + ((first / Math::kTaps + word) * kSums + sum) * hn::Lanes(kI32);
          sums[sum] = Math::add(sums[sum], hn::TableLookupBytesOr0(pixels, picks[word]), hn::LoadU(kI32, own));
        }
      }
    }
    if constexpr (kIsFloat) {
      // Adding it first would round a few pixels otherwise than those that stored models were scored on.
      for (auto& sum : sums) sum = hn::Add(sum, math.half());
    }
    words += taps / Math::kTaps * kSums * hn::Lanes(kI32);
    store_blocks(hn::TableLookupBytes(levels_of(math, sums), compact), out, 3 * kSums);
  }
}

void across(const Filter& filter, const int32_t* offsets, const int32_t* words, const uint8_t* row, uint8_t* out) {
  const auto run = [&]<typename Math>(Math math) {
    constexpr std::array kUnrolled{across_taps<Math, 0>, across_taps<Math, 2>, across_taps<Math, 4>,
                                   across_taps<Math, 6>, across_taps<Math, 8>};
    kUnrolled[filter.taps / 2 < std::ssize(kUnrolled) ? filter.taps / 2 : 0](math, filter, offsets, words, row, out);
  };
  filter.fixed_weights.empty() ? run(FloatingPoint()) : run(FixedPoint{filter.precision});
}

template <typename Math, int Words>
void down_words(Math math, const void* HWY_RESTRICT weights, int64_t words, const uint8_t* const* HWY_RESTRICT rows,
                int64_t bytes, uint8_t* HWY_RESTRICT out) {
  const U8 zero = hn::Zero(kU8);
  for (int64_t index = 0; index < bytes; index += kVectorBytes) {
    std::array<typename Math::Sum, kSums> sums;
    sums.fill(math.half());
    for (int64_t word = 0; word < (Words > 0 ? Words : words); ++word) {
      const I32 weight = hn::Set(kI32, word_at(weights, word));
      const U8 upper_row = hn::LoadU(kU8, rows[word * Math::kTaps] + index);
      const U8 lower_row = Math::kTaps == 2 ? hn::LoadU(kU8, rows[word * 2 + 1] + index) : zero;
      const U8 left = hn::InterleaveLower(kU8, upper_row, lower_row);
      const U8 right = hn::InterleaveUpper(kU8, upper_row, lower_row);
      sums[0] = Math::add(sums[0], hn::InterleaveLower(kU8, left, zero), weight);
      sums[1] = Math::add(sums[1], hn::InterleaveUpper(kU8, left, zero), weight);
      sums[2] = Math::add(sums[2], hn::InterleaveLower(kU8, right, zero), weight);
      sums[3] = Math::add(sums[3], hn::InterleaveUpper(kU8, right, zero), weight);
    }
    hn::StoreU(levels_of(math, sums), kU8, out + index);
  }
}

void down(const Filter& filter, int64_t output, const uint8_t* const* rows, int64_t bytes, uint8_t* out) {
  const auto run = [&]<typename Math>(Math math, const auto& weights) {
    constexpr std::array kUnrolled{down_words<Math, 0>, down_words<Math, 1>, down_words<Math, 2>, down_words<Math, 3>};
    const int64_t words = (filter.counts[output] + Math::kTaps - 1) / Math::kTaps;
    kUnrolled[words < std::ssize(kUnrolled) ? words : 0](math, &weights[output * filter.taps], words, rows, bytes, out);
  };
  filter.fixed_weights.empty() ? run(FloatingPoint(), filter.weights)
                               : run(FixedPoint{filter.precision}, filter.fixed_weights);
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

float kernel(Interpolation interpolation, float x) {
  x = std::abs(x);
  if (interpolation == Interpolation::kBilinear) return std::max(1 - x, 0.0F);
  if (x < 1) return (1.5F * x - 2.5F) * x * x + 1;
  return x < 2 ? ((2.5F - 0.5F * x) * x - 4) * x + 2 : 0;
}

// Several times quicker than std::lround. The offset makes truncation round down.
int64_t nearest(double value) {
  constexpr int64_t kOffset = 1 << 24;
  return static_cast<int64_t>(value + (kOffset + 0.5)) - kOffset;
}

// Small weights get more bits. Rounding the running sum makes them add up exactly, so that a flat area stays as it is.
void add_fixed_weights(Filter& filter) {
  const float largest = std::ranges::max(filter.weights);
  int precision = kMostPrecision;
  while (largest * (1 << precision) > INT16_MAX - 2) --precision;
  filter.precision = precision;
  filter.fixed_weights.resize(filter.weights.size());
  for (int64_t output = 0; output < filter.outputs(); ++output) {
    double sum = 0;
    int64_t given = 0;
    for (int64_t tap = output * filter.taps, end = tap + filter.counts[output]; tap < end; ++tap) {
      sum += filter.weights[tap];
      const int64_t due = tap + 1 == end ? 1 << precision : nearest(sum * (1 << precision));
      filter.fixed_weights[tap] = due - given;
      given = due;
    }
  }
}

template <typename Weight>
void reverse_runs(std::vector<Weight>& weights, int64_t length) {
  std::ranges::reverse(weights);
  for (auto run = weights.begin(); run != weights.end(); run += length) std::reverse(run, run + length);
}

}  // namespace

HWY_EXPORT(arrange);
HWY_EXPORT(across);
HWY_EXPORT(down);

Filter::Filter(Interpolation interpolation, Interval crop, int64_t inputs, int64_t outputs, Arithmetic arithmetic)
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
  weights.resize(outputs * taps);
  for (int64_t output = 0; output < outputs; ++output) {
    const std::span own(&weights[output * taps], counts[output]);
    float total = 0;
    for (int64_t tap = 0; tap < std::ssize(own); ++tap) {
      total += own[tap] = kernel(interpolation, (begin + firsts[output] + tap + 0.5 - centre(output)) / spread);
    }
    for (float& weight : own) weight /= total;
  }
  if (arithmetic == Arithmetic::kFixedPoint) add_fixed_weights(*this);
}

void Filter::reverse_outputs() {
  std::ranges::reverse(firsts);
  std::ranges::reverse(counts);
  reverse_runs(weights, taps);
  reverse_runs(fixed_weights, taps);
}

RowResampler::RowResampler(const Filter& filter)
    : filter_(filter), padded_row_(3 * (filter.end - filter.begin + filter.taps) + kRowSlack) {
  HWY_DYNAMIC_DISPATCH(arrange)(filter, offsets_, words_);
}

void RowResampler::resample(std::span<const uint8_t> row, uint8_t* out) {
  std::ranges::copy(row, padded_row_.begin());
  HWY_DYNAMIC_DISPATCH(across)(filter_, offsets_.data(), words_.data(), padded_row_.data(), out);
}

void resample_down(const Filter& filter, int64_t output, const uint8_t* const* rows, int64_t bytes, uint8_t* out) {
  HWY_DYNAMIC_DISPATCH(down)(filter, output, rows, bytes, out);
}

}  // namespace traind
#endif
