#include "engine/backends/cpu/products/gemm.h"

#include <algorithm>
#include <array>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/backends/cpu/products/gemm.cpp"
#include <hwy/foreach_target.h>  // Must come before the other headers of Highway.

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace traind::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kTag;
constexpr int64_t kLanes = hn::MaxLanes(kTag);
constexpr int kMaxVectors = kLanes >= 16 ? 4 : 2;  // 24 of AVX-512's 32 registers hold sums, or 12 of AVX2's 16.
using Vector = hn::Vec<hn::ScalableTag<float>>;

// Sums in registers, for Vectors whole vectors of each row.
template <int Rows, int Vectors>
struct Sums {
  HWY_INLINE void clear() {
#pragma GCC unroll 24
    for (Vector& sum : sums) sum = hn::Zero(kTag);
  }

  HWY_INLINE void add_outer_product(const float* a, int64_t a_row_stride, const float* b) {
    Vector factors[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) factors[v] = hn::Load(kTag, b + v * kLanes);
#pragma GCC unroll 6
    for (int row = 0; row < Rows; ++row) {
      const Vector scale = hn::Set(kTag, a[row * a_row_stride]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v)
        sums[row * Vectors + v] = hn::MulAdd(scale, factors[v], sums[row * Vectors + v]);
    }
  }

  HWY_INLINE void write(float* c, int64_t c_row_stride, bool accumulate) const {
#pragma GCC unroll 24
    for (int i = 0; i < Rows * Vectors; ++i) {
      float* to = c + i / Vectors * c_row_stride + i % Vectors * kLanes;
      hn::StoreU(accumulate ? hn::Add(sums[i], hn::LoadU(kTag, to)) : sums[i], kTag, to);
    }
  }

  Vector sums[Rows * Vectors];
};

// Computes the product's columns from `column` on into `c`.
template <int Rows, int Vectors>
void multiply_block(const TileProduct& product, int64_t column, float* c, int64_t c_row_stride) {
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Vectors; ++i) __builtin_prefetch(c + i / Vectors * c_row_stride + i % Vectors * kLanes, 1);

  const int64_t row_stride = product.a_row_stride;
  const int64_t depth_stride = product.a_depth_stride;
  bool accumulate = product.accumulate;
  int64_t room = product.longest_sum;
  Sums<Rows, Vectors> sums;
  sums.clear();
  for (const Segment& segment : product.segments) {
    const float* a = product.a + segment.a_offset;
    const float* b = product.panel + segment.panel_row * kPanelWidth + column;
    for (int64_t left = segment.length; left > 0;) {
      if (room == 0) {
        sums.write(c, c_row_stride, std::exchange(accumulate, true));
        sums.clear();
        room = product.longest_sum;
      }
      const int64_t run = std::min(left, room);
      left -= run;
      room -= run;
      for (const float* end = b + run * kPanelWidth; b != end; a += depth_stride, b += kPanelWidth) {
        sums.add_outer_product(a, row_stride, b);
      }
    }
  }
  sums.write(c, c_row_stride, accumulate);
}

template <int... Index>
constexpr auto all_blocks(std::integer_sequence<int, Index...> /*indices*/) {
  return std::array{multiply_block<Index / kMaxVectors + 1, Index % kMaxVectors + 1>...};
}

constexpr auto kBlocks = all_blocks(std::make_integer_sequence<int, kTileRows * kMaxVectors>());

void multiply(const TileProduct& product) {
  constexpr int64_t kWidth = kMaxVectors * kLanes;
  for (int64_t column = 0; column < product.columns; column += kWidth) {
    const int64_t width = std::min(kWidth, product.columns - column);
    const auto block = kBlocks[(product.rows - 1) * kMaxVectors + (width - 1) / kLanes];
    float* c = product.c + column;
    if (width % kLanes == 0) {
      block(product, column, c, product.c_row_stride);
      continue;
    }
    // A ragged edge goes through a tile of whole vectors.
    std::array<float, kTileRows * kWidth> edge{};
    for (int64_t row = 0; row < product.rows && product.accumulate; ++row) {
      std::copy_n(c + row * product.c_row_stride, width, &edge[row * kWidth]);
    }
    block(product, column, edge.data(), kWidth);
    for (int64_t row = 0; row < product.rows; ++row)
      std::copy_n(&edge[row * kWidth], width, c + row * product.c_row_stride);
  }
}

void pack(const float* from, int64_t row_stride, int64_t column_stride, int64_t rows, int64_t columns, float* to) {
  if (column_stride == 1) {
    for (int64_t row = 0; row < rows; ++row, from += row_stride, to += kPanelWidth) {
      int64_t column = 0;
      for (; column + kLanes <= columns; column += kLanes)
        hn::StoreU(hn::LoadU(kTag, from + column), kTag, to + column);
      if (column == columns) continue;
#if HWY_MEM_OPS_MIGHT_FAULT
      std::copy_n(from + column, columns - column, to + column);
#else
      const auto rest = hn::FirstN(kTag, columns - column);
      hn::BlendedStore(hn::MaskedLoad(rest, kTag, from + column), rest, kTag, to + column);
#endif
    }
    return;
  }
  // A transposition, by bands of one cache line of the source.
  constexpr int64_t kBand = 16;
  for (int64_t top = 0; top < rows; top += kBand) {
    const int64_t bottom = std::min(top + kBand, rows);
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t row = top; row < bottom; ++row) {
        to[row * kPanelWidth + column] = from[row * row_stride + column * column_stride];
      }
    }
  }
}

}  // namespace

Gemm target_gemm() { return {multiply, pack}; }

}  // namespace traind::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace traind::cpu {

HWY_EXPORT(target_gemm);

Gemm gemm() { return HWY_DYNAMIC_DISPATCH(target_gemm)(); }

}  // namespace traind::cpu
#endif
