#include "engine/backends/cpu/vector_ops.h"

#include <limits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/backends/cpu/vector_ops.cpp"
#include <hwy/foreach_target.h>  // Must come before the other headers of Highway.

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace traind::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kWide;
constexpr hn::CappedTag<float, 1> kSingle;
constexpr int64_t kLanes = hn::MaxLanes(kWide);
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Calls body(tag, index) for whole vectors, then for each element left, so that nothing past the end is touched.
template <typename Body>
HWY_INLINE void sweep(int64_t count, Body body) {
  int64_t index = 0;
#pragma GCC unroll 4
  for (; index + kLanes <= count; index += kLanes) body(kWide, index);
  for (; index < count; ++index) body(kSingle, index);
}

// Highway's Exp and Log are right only for ordinary arguments, and a diverged loss must not look finite.
template <typename D, typename V>
HWY_INLINE V exponential(D d, V x) {
  return hn::IfThenElse(hn::Lt(x, hn::Set(d, 88.72F)), hn::Exp(d, x), hn::Mul(x, hn::Set(d, kInfinity)));
}

template <typename D, typename V>
HWY_INLINE V sigmoid(D d, V x) {
  const V one = hn::Set(d, 1);
  return hn::Div(one, hn::Add(one, exponential(d, hn::Neg(x))));
}

template <typename D, typename V>
HWY_INLINE V normal_density(D d, V x) {
  return hn::Mul(hn::Exp(d, hn::Mul(hn::Mul(x, x), hn::Set(d, -0.5F))), hn::Set(d, 0.39894228F));
}

// Abramowitz and Stegun's 26.2.17, which is within 7.5e-8.
template <typename D, typename V>
HWY_INLINE V normal_cdf(D d, V x, V density) {
  const V one = hn::Set(d, 1);
  const V t = hn::Div(one, hn::MulAdd(hn::Abs(x), hn::Set(d, 0.2316419F), one));
  V series = hn::MulAdd(t, hn::Set(d, 1.330274429F), hn::Set(d, -1.821255978F));
  series = hn::MulAdd(t, series, hn::Set(d, 1.781477937F));
  series = hn::MulAdd(t, series, hn::Set(d, -0.356563782F));
  series = hn::MulAdd(t, series, hn::Set(d, 0.319381530F));
  const V tail = hn::Mul(hn::Mul(t, series), density);
  return hn::IfThenElse(hn::Lt(x, hn::Zero(d)), tail, hn::Sub(one, tail));
}

template <typename D, typename V>
HWY_INLINE V scramble(D d, V x) {
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<16>(x)), hn::Set(d, kScrambleFirst));
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<15>(x)), hn::Set(d, kScrambleSecond));
  return hn::Xor(x, hn::ShiftRight<16>(x));
}

template <typename D, typename V>
HWY_INLINE V random_uniform(D d, V key, V counter) {
  const hn::RebindToUnsigned<D> words;
  const auto stream = scramble(words, hn::Add(hn::BitCast(words, key), hn::Set(words, 1)));
  const auto bits = hn::ShiftRight<8>(scramble(words, hn::Xor(stream, hn::BitCast(words, counter))));
  return hn::Mul(hn::ConvertTo(d, hn::BitCast(hn::RebindToSigned<D>(), bits)), hn::Set(d, 0x1p-24F));
}

template <ScalarOp Op, typename D, typename V>
HWY_INLINE V unary(D d, V x) {
  const V infinity = hn::Set(d, kInfinity);
  if constexpr (Op == ScalarOp::kExp) {
    return exponential(d, x);
  } else if constexpr (Op == ScalarOp::kLog) {
    const V special = hn::IfThenElse(hn::Eq(x, hn::Zero(d)), hn::Neg(infinity), hn::Sqrt(x));
    return hn::IfThenElse(hn::And(hn::Gt(x, hn::Zero(d)), hn::Lt(x, infinity)), hn::Log(d, x), special);
  } else if constexpr (Op == ScalarOp::kSqrt) {
    return hn::Sqrt(x);
  } else if constexpr (Op == ScalarOp::kSin) {
    return hn::Sin(d, x);
  } else if constexpr (Op == ScalarOp::kSigmoid) {
    return sigmoid(d, x);
  } else if constexpr (Op == ScalarOp::kSilu) {
    return hn::Mul(x, sigmoid(d, x));
  } else if constexpr (Op == ScalarOp::kGelu) {
    return hn::Mul(x, normal_cdf(d, x, normal_density(d, x)));
  } else {
    return x;
  }
}

template <ScalarOp Op, typename D, typename V>
HWY_INLINE V binary(D d, V a, V b) {
  if constexpr (Op == ScalarOp::kAdd) return hn::Add(a, b);
  if constexpr (Op == ScalarOp::kSubtract) return hn::Sub(a, b);
  if constexpr (Op == ScalarOp::kMultiply) return hn::Mul(a, b);
  if constexpr (Op == ScalarOp::kDivide) return hn::Div(a, b);
  if constexpr (Op == ScalarOp::kMaximum) return hn::IfThenElse(hn::Lt(a, b), b, a);
  if constexpr (Op == ScalarOp::kGreater) return hn::IfThenElseZero(hn::Gt(a, b), hn::Set(d, 1));
  if constexpr (Op == ScalarOp::kEqual) return hn::IfThenElseZero(hn::Eq(a, b), hn::Set(d, 1));
  if constexpr (Op == ScalarOp::kRandom) return random_uniform(d, a, b);
  if constexpr (Op == ScalarOp::kSiluGradient) {
    const V gate = sigmoid(d, a);
    return hn::Mul(hn::MulAdd(hn::Mul(a, gate), hn::Sub(hn::Set(d, 1), gate), gate), b);
  }
  if constexpr (Op == ScalarOp::kGeluGradient) {
    const V density = normal_density(d, a);
    return hn::Mul(hn::MulAdd(a, density, normal_cdf(d, a, density)), b);
  }
}

template <ScalarOp Op>
void map_unary(float* result, const float* a, const float* /*b*/, const float* /*c*/, int64_t count) {
  sweep(count, [=](auto d, int64_t i) HWY_ATTR { hn::StoreU(unary<Op>(d, hn::LoadU(d, a + i)), d, result + i); });
}

template <ScalarOp Op>
void map_binary(float* result, const float* a, const float* b, const float* /*c*/, int64_t count) {
  sweep(count, [=](auto d, int64_t i)
                   HWY_ATTR { hn::StoreU(binary<Op>(d, hn::LoadU(d, a + i), hn::LoadU(d, b + i)), d, result + i); });
}

void select(float* result, const float* a, const float* b, const float* c, int64_t count) {
  sweep(count, [=](auto d, int64_t i) HWY_ATTR {
    const auto is_false = hn::Eq(hn::LoadU(d, a + i), hn::Zero(d));
    hn::StoreU(hn::IfThenElse(is_false, hn::LoadU(d, c + i), hn::LoadU(d, b + i)), d, result + i);
  });
}

void multiply_add(float* result, const float* a, const float* b, const float* c, int64_t count) {
  sweep(count, [=](auto d, int64_t i) HWY_ATTR {
    hn::StoreU(hn::MulAdd(hn::LoadU(d, a + i), hn::LoadU(d, b + i), hn::LoadU(d, c + i)), d, result + i);
  });
}

MapFunction map(ScalarOp op) {
  using enum ScalarOp;
  switch (op) {
    case kCopy: return map_unary<kCopy>;
    case kExp: return map_unary<kExp>;
    case kLog: return map_unary<kLog>;
    case kSqrt: return map_unary<kSqrt>;
    case kSin: return map_unary<kSin>;
    case kSigmoid: return map_unary<kSigmoid>;
    case kSilu: return map_unary<kSilu>;
    case kGelu: return map_unary<kGelu>;
    case kAdd: return map_binary<kAdd>;
    case kSubtract: return map_binary<kSubtract>;
    case kMultiply: return map_binary<kMultiply>;
    case kDivide: return map_binary<kDivide>;
    case kMaximum: return map_binary<kMaximum>;
    case kGreater: return map_binary<kGreater>;
    case kEqual: return map_binary<kEqual>;
    case kSelect: return select;
    case kSiluGradient: return map_binary<kSiluGradient>;
    case kGeluGradient: return map_binary<kGeluGradient>;
    case kRandom: return map_binary<kRandom>;
    case kLoad:
    case kConstant:
    case kIndex: break;
  }
  return nullptr;
}

template <Reduction Kind>
constexpr ScalarOp kCombine = Kind == Reduction::kMax ? ScalarOp::kMaximum : ScalarOp::kAdd;

// Moments take two passes over the tile, which is in L1: first the mean, then the deviations from it.
template <Reduction Kind>
void down_columns(const float* tile, int64_t rows, int64_t columns, Partial result) {
  const float share = 1 / static_cast<float>(rows);
  sweep(columns, [=](auto d, int64_t column) HWY_ATTR {
    const float* top = tile + column;
    auto total = hn::LoadU(d, top);
    for (int64_t row = 1; row < rows; ++row)
      total = binary<kCombine<Kind>>(d, total, hn::LoadU(d, top + row * columns));
    if constexpr (Kind == Reduction::kMoments) {
      total = hn::Mul(total, hn::Set(d, share));
      auto squares = hn::Zero(d);
      for (int64_t row = 0; row < rows; ++row) {
        const auto deviation = hn::Sub(hn::LoadU(d, top + row * columns), total);
        squares = hn::MulAdd(deviation, deviation, squares);
      }
      hn::StoreU(squares, d, result.second + column);
    }
    hn::StoreU(total, d, result.first + column);
  });
}

// Combines term(tag, index) over a run.
template <ScalarOp Op, typename Term>
HWY_INLINE float fold(int64_t count, Term term) {
  auto wide = hn::Set(kWide, Op == ScalarOp::kAdd ? 0 : -kInfinity);
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) wide = binary<Op>(kWide, wide, term(kWide, index));
  wide = Op == ScalarOp::kAdd ? hn::SumOfLanes(kWide, wide) : hn::MaxOfLanes(kWide, wide);
  auto total = hn::Set(kSingle, hn::GetLane(wide));
  for (; index < count; ++index) total = binary<Op>(kSingle, total, term(kSingle, index));
  return hn::GetLane(total);
}

template <Reduction Kind>
void along_rows(const float* tile, int64_t rows, int64_t columns, Partial result) {
  for (int64_t row = 0; row < rows; ++row, tile += columns) {
    float total = fold<kCombine<Kind>>(columns, [=](auto d, int64_t i) HWY_ATTR { return hn::LoadU(d, tile + i); });
    if constexpr (Kind == Reduction::kMoments) {
      total /= static_cast<float>(columns);
      result.second[row] = fold<ScalarOp::kAdd>(columns, [=](auto d, int64_t i) HWY_ATTR {
        const auto deviation = hn::Sub(hn::LoadU(d, tile + i), hn::Set(d, total));
        return hn::Mul(deviation, deviation);
      });
    }
    result.first[row] = total;
  }
}

template <Reduction Kind>
void merge(Partial total, int64_t total_count, Partial part, int64_t part_count, int64_t results) {
  if constexpr (Kind != Reduction::kMoments) {
    map_binary<kCombine<Kind>>(total.first, total.first, part.first, nullptr, results);
  } else {  // Chan's formula.
    const float share = static_cast<float>(part_count) / static_cast<float>(total_count + part_count);
    const float weight = static_cast<float>(total_count) * share;
    sweep(results, [=](auto d, int64_t i) HWY_ATTR {
      const auto mean = hn::LoadU(d, total.first + i);
      const auto gap = hn::Sub(hn::LoadU(d, part.first + i), mean);
      const auto squares = hn::Add(hn::LoadU(d, total.second + i), hn::LoadU(d, part.second + i));
      hn::StoreU(hn::MulAdd(gap, hn::Set(d, share), mean), d, total.first + i);
      hn::StoreU(hn::MulAdd(hn::Mul(gap, gap), hn::Set(d, weight), squares), d, total.second + i);
    });
  }
}

template <Reduction Kind>
constexpr Reducer kReducer{down_columns<Kind>, along_rows<Kind>, merge<Kind>};

Reducer reducer(Reduction reduction) {
  if (reduction == Reduction::kMoments) return kReducer<Reduction::kMoments>;
  return reduction == Reduction::kMax ? kReducer<Reduction::kMax> : kReducer<Reduction::kSum>;
}

}  // namespace

VectorOps target_vector_ops() { return {map, multiply_add, reducer}; }

}  // namespace traind::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace traind::cpu {

HWY_EXPORT(target_vector_ops);

VectorOps vector_ops() { return HWY_DYNAMIC_DISPATCH(target_vector_ops)(); }

}  // namespace traind::cpu
#endif
