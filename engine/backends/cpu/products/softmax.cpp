#include "engine/backends/cpu/products/softmax.h"

#include <cmath>
#include <limits>

#include "engine/ops/attention.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/backends/cpu/products/softmax.cpp"
#include <hwy/foreach_target.h>  // Must come before the other headers of Highway.

#include "engine/backends/cpu/pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace traind::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::ScalableTag<float> kTag;
constexpr float kNever = -std::numeric_limits<float>::infinity();
using Vector = hn::Vec<hn::ScalableTag<float>>;

// exp(x) for x up to about 0, which spares it the cases of overflow. NaN stays NaN.
HWY_INLINE Vector decay(Vector x) {
  constexpr hn::RebindToSigned<hn::ScalableTag<float>> kIntegers;
  const Vector rounder = hn::Set(kTag, 0x1.8p23F + 127);  // Leaves a biased exponent in the lowest bits of a sum.
  const Vector shifted = hn::MulAdd(x, hn::Set(kTag, 1.44269504F), rounder);
  const Vector whole = hn::Sub(shifted, rounder);
  const Vector rest = hn::NegMulAdd(whole, hn::Set(kTag, -2.12194440e-4F),  // The two parts of ln 2.
                                    hn::NegMulAdd(whole, hn::Set(kTag, 0.693359375F), x));
  Vector series = hn::Set(kTag, 1.0F / 5040);
#pragma GCC unroll 7
  for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = hn::MulAdd(series, rest, hn::Set(kTag, term));
  }
  const Vector power = hn::BitCast(kTag, hn::ShiftLeft<23>(hn::BitCast(kIntegers, shifted)));
  return hn::IfThenZeroElse(hn::Lt(x, hn::Set(kTag, -87.0F)), hn::Mul(series, power));
}

void add_bias(float* scores, int64_t count, float scale, const float* bias, int64_t stride) {
  const auto add = [&](auto d, int64_t i) HWY_ATTR {
    const auto added = hn::LoadU(d, bias + i * stride);
    const auto sum = hn::MulAdd(hn::LoadU(d, scores + i), hn::Set(d, scale), added);
    hn::StoreU(hn::IfThenElse(hn::Le(added, hn::Set(d, kMaskedBias)), hn::Set(d, kNever), sum), d, scores + i);
  };
  int64_t i = 0;
  for (; stride == 1 && i + kLanes <= count; i += kLanes) add(kTag, i);
  for (; i < count; ++i) add(hn::CappedTag<float, 1>(), i);
}

float forward(float* scores, int64_t count, float scale) {
  for (int64_t i = count; i % kLanes != 0; ++i) scores[i] = kNever;
  Vector largest = hn::Load(kTag, scores);
  for (int64_t i = kLanes; i < count; i += kLanes) largest = hn::Max(largest, hn::Load(kTag, scores + i));
  const Vector factor = hn::Set(kTag, scale);
  const Vector shift = hn::Mul(hn::MaxOfLanes(kTag, largest), factor);
  if (hn::GetLane(shift) == kNever && std::all_of(scores, scores + count, [](float x) { return x == kNever; })) {
    std::fill_n(scores, count, 0.0F);
    return 0;
  }

  Vector total = hn::Zero(kTag);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vector weight = decay(hn::MulSub(hn::Load(kTag, scores + i), factor, shift));
    total = hn::Add(total, weight);
    hn::Store(weight, kTag, scores + i);
  }
  total = hn::SumOfLanes(kTag, total);
  const Vector share = hn::Div(hn::Set(kTag, 1), total);
  for (int64_t i = 0; i < count; i += kLanes) hn::Store(hn::Mul(hn::Load(kTag, scores + i), share), kTag, scores + i);
  return hn::GetLane(shift) + std::log(hn::GetLane(total));
}

void backward(float* scores, float* gradients, int64_t count, float scale, float log_sum, float expected,
              float factor) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vector probability =
        decay(hn::MulSub(hn::Load(kTag, scores + i), hn::Set(kTag, scale), hn::Set(kTag, log_sum)));
    const Vector excess = hn::Sub(hn::Load(kTag, gradients + i), hn::Set(kTag, expected));
    hn::Store(probability, kTag, scores + i);
    hn::Store(hn::Mul(hn::Mul(probability, hn::Set(kTag, factor)), excess), kTag, gradients + i);
  }
}

void drop(float* values, int64_t count, float seed, float rate) {
  const Vector factor = hn::Set(kTag, 1 / (1 - rate));
  Vector keys = hn::Iota(kTag, 0);
  for (int64_t i = 0; i < count; i += kLanes, keys = hn::Add(keys, hn::Set(kTag, kLanes))) {
    const auto drops = hn::Lt(random_lanes(kTag, hn::Set(kTag, seed), keys), hn::Set(kTag, rate));
    hn::Store(hn::Mul(hn::Load(kTag, values + i), hn::IfThenZeroElse(drops, factor)), kTag, values + i);
  }
}

float dot(const float* a, const float* b, int64_t count) {
  Vector sums = hn::Zero(kTag);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) sums = hn::MulAdd(hn::LoadU(kTag, a + i), hn::LoadU(kTag, b + i), sums);
  float sum = hn::GetLane(hn::SumOfLanes(kTag, sums));
  for (; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

}  // namespace

SoftmaxOps target_softmax_ops() { return {add_bias, forward, backward, drop, dot}; }

}  // namespace traind::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace traind::cpu {

HWY_EXPORT(target_softmax_ops);

SoftmaxOps softmax_ops() { return HWY_DYNAMIC_DISPATCH(target_softmax_ops)(); }

}  // namespace traind::cpu
#endif
