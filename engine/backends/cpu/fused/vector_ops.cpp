#include "engine/backends/cpu/fused/vector_ops.h"

#include <bit>
#include <cmath>
#include <limits>

#include "base/error.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/backends/cpu/fused/vector_ops.cpp"
#include <hwy/foreach_target.h>  // Must come before the other headers of Highway.

#include <hwy/contrib/math/math-inl.h>

#include "engine/backends/cpu/pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace traind::cpu::HWY_NAMESPACE {
namespace {

constexpr Wide kWide;
constexpr Single kSingle;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Calls body(tag, index) for whole vectors, then for each element left, so that nothing past the end is touched.
template <typename Body>
HWY_INLINE void sweep(int64_t count, Body body) {
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) body(kWide, index);
#pragma GCC unroll 1
  for (; index < count; ++index) body(kSingle, index);
}

void map_random(float* result, const float* keys, const float* counters, int64_t count) {
  sweep(count, [=](auto d, int64_t i) HWY_ATTR {
    hn::StoreU(random_lanes(d, hn::LoadU(d, keys + i), hn::LoadU(d, counters + i)), d, result + i);
  });
}

// Highway's Exp and Log are right only for ordinary arguments, and a diverged loss must not look finite.
template <ScalarOp Op, typename D, typename V>
HWY_INLINE V unary(D d, V x) {
  if constexpr (Op == ScalarOp::kExp) {
    return hn::IfThenElse(hn::Lt(x, hn::Set(d, 88.72F)), hn::Exp(d, x), hn::Mul(x, hn::Set(d, kInfinity)));
  } else if constexpr (Op == ScalarOp::kLog) {
    const V infinity = hn::Set(d, kInfinity);
    const V special = hn::IfThenElse(hn::Eq(x, hn::Zero(d)), hn::Neg(infinity), hn::Sqrt(x));
    return hn::IfThenElse(hn::And(hn::Gt(x, hn::Zero(d)), hn::Lt(x, infinity)), hn::Log(d, x), special);
  } else if constexpr (Op == ScalarOp::kCos) {
    return hn::Cos(d, x);
  } else if constexpr (Op == ScalarOp::kFloor) {
    return hn::Floor(x);
  } else {
    return hn::Sin(d, x);
  }
}

template <ScalarOp Op>
void map_unary(float* result, const float* x, const float* /*b*/, int64_t count) {
  sweep(count, [=](auto d, int64_t i) HWY_ATTR { hn::StoreU(unary<Op>(d, hn::LoadU(d, x + i)), d, result + i); });
}

// Returns where the packs that fit end.
template <ScalarOp Op, typename Tag, int Count>
HWY_INLINE int64_t gelu_packs(float* result, const float* x, const float* dy, int64_t at, int64_t count) {
  using P = Pack<Tag, Count>;
  for (; at + Count * P::kStep <= count; at += Count * P::kStep) {
    const P value = P::load(x + at);
    const Normal<P> normal(value);
    if constexpr (Op == ScalarOp::kGelu) {
      (value * normal.cdf).store(result + at);
    } else {
      (value.times_plus(normal.density, normal.cdf) * P::load(dy + at)).store(result + at);
    }
  }
  return at;
}

template <ScalarOp Op>
void map_gelu(float* result, const float* x, const float* dy, int64_t count) {
  int64_t at = gelu_packs<Op, Wide, kPackVectors>(result, x, dy, 0, count);
  at = gelu_packs<Op, Wide, 1>(result, x, dy, at, count);
  gelu_packs<Op, Single, 1>(result, x, dy, at, count);
}

int32_t to_integer(float x) {
  if (x >= 0x1p31F) return std::numeric_limits<int32_t>::max();
  return std::isnan(x) ? 0 : static_cast<int32_t>(std::max(x, -0x1p31F));
}

template <ScalarOp Op>
HWY_INLINE float on_integers(int64_t a, int64_t b) {
  using enum ScalarOp;
  if (Op == kIntegerGreater) return a > b ? 1 : 0;
  if (Op == kIntegerEqual) return a == b ? 1 : 0;
  if (Op == kIntegerDivide) return std::bit_cast<float>(static_cast<int32_t>(b == 0 ? 0 : a / b));
  return std::bit_cast<float>(static_cast<int32_t>(Op == kIntegerAdd ? a + b : Op == kIntegerSubtract ? a - b : a * b));
}

template <ScalarOp Op>
void map_integers(float* result, const float* a, const float* b, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    if constexpr (Op == ScalarOp::kToInteger) {
      result[i] = std::bit_cast<float>(to_integer(a[i]));
    } else if constexpr (Op == ScalarOp::kFromInteger) {
      result[i] = static_cast<float>(std::bit_cast<int32_t>(a[i]));
    } else {
      result[i] = on_integers<Op>(std::bit_cast<int32_t>(a[i]), std::bit_cast<int32_t>(b[i]));
    }
  }
}

MapFunction map(ScalarOp op) {
  using enum ScalarOp;
  switch (op) {
    case kExp: return map_unary<kExp>;
    case kLog: return map_unary<kLog>;
    case kSin: return map_unary<kSin>;
    case kGelu: return map_gelu<kGelu>;
    case kGeluGradient: return map_gelu<kGeluGradient>;
    case kRandom: return map_random;
    case kCos: return map_unary<kCos>;
    case kFloor: return map_unary<kFloor>;
    case kToInteger: return map_integers<kToInteger>;
    case kFromInteger: return map_integers<kFromInteger>;
    case kIntegerAdd: return map_integers<kIntegerAdd>;
    case kIntegerSubtract: return map_integers<kIntegerSubtract>;
    case kIntegerMultiply: return map_integers<kIntegerMultiply>;
    case kIntegerDivide: return map_integers<kIntegerDivide>;
    case kIntegerGreater: return map_integers<kIntegerGreater>;
    case kIntegerEqual: return map_integers<kIntegerEqual>;
    default: fail(ErrorCode::kUnimplemented, "the CPU has no scalar op number {}", static_cast<int>(op));
  }
}

template <Reduction Kind, typename V>
HWY_INLINE V combine(V total, V term) {
  return Kind == Reduction::kMax ? hn::IfThenElse(hn::Lt(total, term), term, total) : hn::Add(total, term);
}

// Moments take two passes over the tile, which is in L1: first the mean, then the deviations from it.
template <Reduction Kind>
void down_columns(const float* tile, int64_t rows, int64_t columns, Partial result) {
  const float share = 1 / static_cast<float>(rows);
  sweep(columns, [=](auto d, int64_t column) HWY_ATTR {
    const float* top = tile + column;
    auto total = hn::LoadU(d, top);
    for (int64_t row = 1; row < rows; ++row) total = combine<Kind>(total, hn::LoadU(d, top + row * columns));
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
template <Reduction Kind, typename Term>
HWY_INLINE float fold(int64_t count, Term term) {
  constexpr float kStart = Kind == Reduction::kMax ? -kInfinity : 0;
  auto total = hn::Set(kSingle, kStart);
  int64_t index = 0;
  if (count >= 2 * kLanes) {
    auto even = hn::Set(kWide, kStart);
    auto odd = even;
    for (; index + 2 * kLanes <= count; index += 2 * kLanes) {
      even = combine<Kind>(even, term(kWide, index));
      odd = combine<Kind>(odd, term(kWide, index + kLanes));
    }
    even = combine<Kind>(even, odd);
    even = Kind == Reduction::kMax ? hn::MaxOfLanes(kWide, even) : hn::SumOfLanes(kWide, even);
    total = hn::Set(kSingle, hn::GetLane(even));
  }
  for (; index < count; ++index) total = combine<Kind>(total, term(kSingle, index));
  return hn::GetLane(total);
}

template <Reduction Kind>
void along_rows(const float* tile, int64_t rows, int64_t columns, Partial result) {
  for (int64_t row = 0; row < rows; ++row, tile += columns) {
    float total = fold<Kind>(columns, [=](auto d, int64_t i) HWY_ATTR { return hn::LoadU(d, tile + i); });
    if constexpr (Kind == Reduction::kMoments) {
      total /= static_cast<float>(columns);
      result.second[row] = fold<Reduction::kSum>(columns, [=](auto d, int64_t i) HWY_ATTR {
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
    sweep(results, [=](auto d, int64_t i) HWY_ATTR {
      hn::StoreU(combine<Kind>(hn::LoadU(d, total.first + i), hn::LoadU(d, part.first + i)), d, total.first + i);
    });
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

// Calls copy(position in memory, position in the tile). The longer loop is innermost.
template <typename Copy>
HWY_INLINE void for_each_element(const TileView view, Copy copy) {
  const auto [offset, rows, columns, row_stride, column_stride] = view;
  if (columns < kLanes) {
    for (int64_t column = 0; column < columns; ++column) {
      const int64_t top = offset + column * column_stride;
      for (int64_t row = 0; row < rows; ++row) copy(top + row * row_stride, row * columns + column);
    }
    return;
  }
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t left = offset + row * row_stride;
    if (column_stride == 0) {  // The compiler vectorises the loops for strides 0 and 1.
      for (int64_t column = 0; column < columns; ++column) copy(left, row * columns + column);
    } else if (column_stride == 1) {
      for (int64_t column = 0; column < columns; ++column) copy(left + column, row * columns + column);
    } else {
      for (int64_t column = 0; column < columns; ++column) copy(left + column * column_stride, row * columns + column);
    }
  }
}

template <typename Element>
HWY_NOINLINE void convert(const Element* HWY_RESTRICT memory, const TileView& view, float* HWY_RESTRICT tile) {
  for_each_element(view, [&](int64_t from, int64_t to) HWY_ATTR { tile[to] = static_cast<float>(memory[from]); });
}

void gather(DType dtype, const std::byte* memory, const TileView& view, float* tile) {
  if (dtype == DType::kU8) return convert(reinterpret_cast<const uint8_t*>(memory), view, tile);
  convert(reinterpret_cast<const float*>(memory), view, tile);
}

template <typename Element>
HWY_NOINLINE void convert_back(const float* HWY_RESTRICT tile, const TileView& view, Element* HWY_RESTRICT memory) {
  for_each_element(view, [&](int64_t to, int64_t from) HWY_ATTR { memory[to] = static_cast<Element>(tile[from]); });
}

void scatter(const float* tile, const TileView& view, DType dtype, std::byte* memory) {
  if (dtype == DType::kU8) return convert_back(tile, view, reinterpret_cast<uint8_t*>(memory));
  convert_back(tile, view, reinterpret_cast<float*>(memory));
}

void write_positions(const TileView& view, float* tile) {
  for_each_element(view, [&](int64_t position, int64_t to) HWY_ATTR { tile[to] = static_cast<float>(position); });
}

}  // namespace

VectorOps target_vector_ops() { return {map, reducer, gather, scatter, write_positions}; }

}  // namespace traind::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace traind::cpu {

HWY_EXPORT(target_vector_ops);

VectorOps vector_ops() { return HWY_DYNAMIC_DISPATCH(target_vector_ops)(); }

}  // namespace traind::cpu
#endif
