#include "engine/backends/cpu/gemm.h"

#include <algorithm>
#include <array>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/backends/cpu/gemm.cpp"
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

// Computes Vectors whole vectors of each row, from `column` of the panel, into `c`.
template <int Rows, int Vectors>
void multiply_block(const TileProduct& product, int64_t column, float* c, int64_t c_row_stride) {
  Vector sums[Rows][Vectors];
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      sums[row][v] = hn::Zero(kTag);
      __builtin_prefetch(c + row * c_row_stride + v * kLanes, 1);
    }
  }

  const int64_t row_stride = product.a_row_stride;
  const int64_t depth_stride = product.a_depth_stride;
  for (const Segment& segment : product.segments) {
    const float* a = product.a + segment.a_offset;
    const float* b = product.panel + segment.panel_row * kPanelWidth + column;
    for (const float* end = b + segment.length * kPanelWidth; b != end; a += depth_stride, b += kPanelWidth) {
      Vector factors[Vectors];
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) factors[v] = hn::Load(kTag, b + v * kLanes);
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        const Vector scale = hn::Set(kTag, a[row * row_stride]);
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) sums[row][v] = hn::MulAdd(scale, factors[v], sums[row][v]);
      }
    }
  }

  const bool accumulate = product.accumulate;
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      float* to = c + row * c_row_stride + v * kLanes;
      hn::StoreU(accumulate ? hn::Add(sums[row][v], hn::LoadU(kTag, to)) : sums[row][v], kTag, to);
    }
  }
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
