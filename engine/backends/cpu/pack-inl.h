// Arithmetic on a few vectors at once. One vector's exponential is a chain of dependent instructions, longer than the
// processor can look ahead; taking each step for several vectors in turn keeps its units busy.

// Highway includes this once for each instruction set.
#if defined(TRAIND_CPU_PACK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TRAIND_CPU_PACK_INL_H
#undef TRAIND_CPU_PACK_INL_H
#else
#define TRAIND_CPU_PACK_INL_H
#endif

#include <hwy/highway.h>

#include <numbers>

#include "engine/ops/scalar.h"

HWY_BEFORE_NAMESPACE();
namespace traind::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Wide = hn::ScalableTag<float>;
using Single = hn::CappedTag<float, 1>;
constexpr int64_t kLanes = hn::MaxLanes(Wide());

constexpr int kPackVectors = 4;  // As many as AVX2 has registers for.

template <typename Tag, int Count>
struct Pack {
  using Vector = hn::Vec<Tag>;
  static constexpr Tag kTag{};
  static constexpr hn::RebindToSigned<Tag> kIntegers{};
  static constexpr hn::Rebind<uint8_t, Tag> kBytes{};
  static constexpr int kCount = Count;
  static constexpr int64_t kStep = hn::MaxLanes(kTag);

  Pack() = default;
  HWY_INLINE Pack(float all) {
    for (Vector& part : parts) part = hn::Set(kTag, all);
  }

  template <typename Make>
  static HWY_INLINE Pack of(Make make) {
    Pack result;
#pragma GCC unroll 8
    for (int i = 0; i < Count; ++i) result.parts[i] = make(i);
    return result;
  }

  static HWY_INLINE Pack load(const float* from) {
    return of([=](int i) HWY_ATTR { return hn::LoadU(kTag, from + i * kStep); });
  }
  HWY_INLINE void store(float* to) const {
    for (int i = 0; i < Count; ++i) hn::StoreU(parts[i], kTag, to + i * kStep);
  }

  // A non-temporal store, which bypasses the caches. Whole vectors must be aligned.
  HWY_INLINE void stream(float* to) const {
    if constexpr (kStep == 1) {
      store(to);
    } else {
      for (int i = 0; i < Count; ++i) hn::Stream(parts[i], kTag, to + i * kStep);
    }
  }

  HWY_INLINE Vector operator[](int i) const { return parts[i]; }
  HWY_INLINE Pack operator+(const Pack& b) const {
    return of([&](int i) HWY_ATTR { return hn::Add(parts[i], b[i]); });
  }
  HWY_INLINE Pack operator-(const Pack& b) const {
    return of([&](int i) HWY_ATTR { return hn::Sub(parts[i], b[i]); });
  }
  HWY_INLINE Pack operator*(const Pack& b) const {
    return of([&](int i) HWY_ATTR { return hn::Mul(parts[i], b[i]); });
  }
  HWY_INLINE Pack operator/(const Pack& b) const {
    return of([&](int i) HWY_ATTR { return hn::Div(parts[i], b[i]); });
  }
  HWY_INLINE Pack times_plus(const Pack& b, const Pack& c) const {
    return of([&](int i) HWY_ATTR { return hn::MulAdd(parts[i], b[i], c[i]); });
  }

  Vector parts[Count];
};

// The pairwise sum of the pack's vectors.
template <typename Tag, int Count>
HWY_INLINE hn::Vec<Tag> sum_of(Pack<Tag, Count> x) {
  for (int half = Count / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) x.parts[i] = hn::Add(x[i], x[i + half]);
  }
  return x[0];
}

// Evaluates a polynomial by Horner's rule. The coefficients go from the highest down.
template <typename P, typename... Rest>
HWY_INLINE P polynomial(const P& x, float highest, Rest... rest) {
  P sum = highest;
  ((sum = sum.times_plus(x, rest)), ...);
  return sum;
}

// 2^(x * factor) as mantissa * scale, within 2e-7 of itself. The exponent must round into [-127, 128], whose ends give
// 0 and infinity.
template <typename P>
struct PowerOfTwo {
  HWY_INLINE PowerOfTwo(const P& x, float factor) {
    // Adding this rounds to a whole number, and leaves it in the lowest bits with the bias of a float's exponent.
    constexpr float kRounder = 0x1.8p23F + 127;
    const P rounded = x.times_plus(factor, kRounder);
    const P fraction = x.times_plus(factor, P(kRounder) - rounded);
    scale = P::of(
        [&](int i) HWY_ATTR { return hn::BitCast(P::kTag, hn::ShiftLeft<23>(hn::BitCast(P::kIntegers, rounded[i]))); });
    mantissa = polynomial(fraction, 0.0013264727F, 0.009671513F, 0.055507336F, 0.24022242F, 0.693147F, 1.0F);
  }

  P mantissa;
  P scale;
};

// 1 + e^-x, which reaches both 1 and infinity.
template <typename P>
HWY_INLINE P sigmoid_divisor(const P& x) {
  const auto low = hn::Set(P::kTag, -88.7F);
  const auto high = hn::Set(P::kTag, 88);
  // The operands' order keeps a NaN on x86.
  const P bounded = P::of([&](int i) HWY_ATTR { return hn::Min(high, hn::Max(low, x[i])); });
  const PowerOfTwo<P> power(bounded, -std::numbers::log2e_v<float>);
  return power.mantissa.times_plus(power.scale, 1);
}

// The derivative of SiLU at x.
template <typename V>
HWY_INLINE V silu_slope(V sigmoid, V x) {
  return hn::MulAdd(hn::NegMulAdd(sigmoid, sigmoid, sigmoid), x, sigmoid);
}

// The standard normal distribution. Its tail is Abramowitz and Stegun's 26.2.17, which is within 7.5e-8.
template <typename P>
struct Normal {
  HWY_INLINE explicit Normal(const P& x) {
    const auto limit = hn::Set(P::kTag, 13.26F);  // The density is 0 in fp32 beyond this limit.
    const P distance = P::of([&](int i) HWY_ATTR { return hn::Min(limit, hn::Abs(x[i])); });
    const P t = P(1) / distance.times_plus(0.2316419F, 1);
    const PowerOfTwo<P> power(distance * distance, -std::numbers::log2e_v<float> / 2);
    density = power.mantissa * 0.39894228F * power.scale;
    const P tail = polynomial(t, 1.330274429F, -1.821255978F, 1.781477937F, -0.356563782F, 0.319381530F) * t * density;
    const P rest = P(1) - tail;
    cdf = P::of([&](int i) HWY_ATTR { return hn::IfThenElse(hn::Lt(x[i], hn::Zero(P::kTag)), tail[i], rest[i]); });
  }

  P density;
  P cdf;
};

template <typename D, typename V>
HWY_INLINE V scramble(D d, V x) {
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<16>(x)), hn::Set(d, kScrambleFirst));
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<15>(x)), hn::Set(d, kScrambleSecond));
  return hn::Xor(x, hn::ShiftRight<16>(x));
}

// ScalarOp::kRandom.
template <typename D, typename V>
HWY_INLINE V random_lanes(D d, V keys, V counters) {
  const hn::RebindToUnsigned<D> words;
  const auto stream = scramble(words, hn::Add(hn::BitCast(words, keys), hn::Set(words, 1)));
  const auto bits = scramble(words, hn::Xor(stream, hn::BitCast(words, counters)));
  const auto whole = hn::ConvertTo(d, hn::BitCast(hn::RebindToSigned<D>(), hn::ShiftRight<8>(bits)));
  return hn::Mul(whole, hn::Set(d, 0x1p-24F));
}

}  // namespace traind::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
