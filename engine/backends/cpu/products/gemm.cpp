#include "engine/backends/cpu/products/gemm.h"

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
constexpr int64_t kWidth = kMaxVectors * kLanes;
using Vector = hn::Vec<hn::ScalableTag<float>>;

using RowPointers = std::array<const float*, kTileRows>;

// The part of a product that fits in registers.
struct Tile {
  RowPointers a;
  RowPointers c;
  RowPointers ahead;    // For each term of the sum, one float of each of these is prefetched.
  RowPointers c_ahead;  // Where a later tile will store.
  const float* b;
  int64_t column;
};

// Sums in registers, for Vectors whole vectors of each row.
template <int Height, int Vectors>
struct Sums {
  HWY_INLINE void clear() {
#pragma GCC unroll 24
    for (Vector& sum : sums) sum = hn::Zero(kTag);
  }

  HWY_INLINE void add_outer_product(const float* const (&a)[Height], int64_t index, const float* b) {
    Vector factors[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) factors[v] = hn::LoadU(kTag, b + v * kLanes);
#pragma GCC unroll 6
    for (int row = 0; row < Height; ++row) {
      const Vector scale = hn::Set(kTag, a[row][index]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        sums[row * Vectors + v] = hn::MulAdd(scale, factors[v], sums[row * Vectors + v]);
      }
    }
  }

  HWY_INLINE void store(const Tile& tile, bool accumulate) {
    const int64_t column = tile.column;
#pragma GCC unroll 6
    for (int row = 0; row < Height; ++row) {
      float* to = const_cast<float*>(tile.c[row]) + column;
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        const Vector sum = sums[row * Vectors + v];
        hn::StoreU(accumulate ? hn::Add(sum, hn::LoadU(kTag, to + v * kLanes)) : sum, kTag, to + v * kLanes);
      }
    }
  }

  Vector sums[Height * Vectors];
};

template <int Height, int Vectors>
void multiply_tile(const Product& product, const Tile& tile) {
  const float* a[Height];
#pragma GCC unroll 6
  for (int row = 0; row < Height; ++row) {
    a[row] = tile.a[row];
#pragma GCC unroll 4
    for (int at = 0; at < Vectors * kLanes; at += kLineFloats) {
      __builtin_prefetch(tile.c_ahead[row] + tile.column + at, 1);
    }
  }

  const int64_t a_step = product.a_depth_stride;
  const int64_t b_step = product.b.row_stride;
  bool accumulate = product.accumulate;
  int64_t room = product.longest_sum;
  Sums<Height, Vectors> sums;
  sums.clear();
  for (const Segment& segment : product.segments) {
    int64_t index = segment.a_offset;
    const float* b = tile.b + segment.b_row * b_step;
    for (int64_t done = 0; done < segment.length; done += kLineFloats) {
      if (room <= 0) {
        sums.store(tile, std::exchange(accumulate, true));
        sums.clear();
        room = product.longest_sum;
      }
#pragma GCC unroll 6
      for (const float* row : tile.ahead) __builtin_prefetch(row + segment.a_offset + done, 0, 2);
      const int64_t run = std::min(kLineFloats, segment.length - done);
      room -= run;
      if (run == kLineFloats) {
#pragma GCC unroll 4
        for (int k = 0; k < kLineFloats; ++k, index += a_step, b += b_step) sums.add_outer_product(a, index, b);
      } else {
#pragma GCC unroll 1
        for (const float* end = b + run * b_step; b != end; index += a_step, b += b_step) {
          sums.add_outer_product(a, index, b);
        }
      }
    }
  }
  sums.store(tile, accumulate);
}

template <int... Index>
constexpr auto all_tiles(std::integer_sequence<int, Index...> /*indices*/) {
  return std::array{multiply_tile<Index / kMaxVectors + 1, Index % kMaxVectors + 1>...};
}

constexpr auto kTiles = all_tiles(std::make_integer_sequence<int, kTileRows * kMaxVectors>());

// Touches nothing past the end of either run.
template <int Lanes = kLanes>
HWY_INLINE void copy(const float* from, int64_t count, float* to) {
  constexpr hn::CappedTag<float, Lanes> kPart;
  if constexpr (Lanes > 1) {
    if (count < Lanes) return copy<Lanes / 2>(from, count, to);
  }
  for (int64_t i = 0; i + Lanes < count; i += Lanes) hn::StoreU(hn::LoadU(kPart, from + i), kPart, to + i);
  hn::StoreU(hn::LoadU(kPart, from + count - Lanes), kPart, to + count - Lanes);
}

// A ragged edge goes through a tile of whole vectors.
void multiply_edge(const Product& product, const Tile& tile, int64_t height, int64_t width) {
  HWY_ALIGN float edge[kTileRows][kWidth];
  Tile padded = tile;
  padded.column = 0;
  for (int64_t row = 0; row < height; ++row) {
    padded.c[row] = edge[row];
    padded.c_ahead[row] += tile.column;
    if (product.accumulate) copy(tile.c[row] + tile.column, width, edge[row]);
  }
  kTiles[(height - 1) * kMaxVectors + (width - 1) / kLanes](product, padded);
  for (int64_t row = 0; row < height; ++row) copy(edge[row], width, const_cast<float*>(tile.c[row]) + tile.column);
}

// Walks through a product's upcoming matrices, in runs as long as a tile's sum.
class Lookahead {
 public:
  explicit Lookahead(const Product& product)
      : left_(product.upcoming), run_(product.segments.empty() ? 0 : product.segments[0].length) {}

  void advance(Tile& tile) {
    for (int64_t i = 0; i < kTileRows && !left_.empty(); ++i) {
      const Matrix& matrix = left_.front();
      tile.ahead[i] = matrix.at[row_] + column_;
      column_ += run_;
      if (column_ < matrix.columns) continue;
      if (!matrix.at.offsets && matrix.at.stride == matrix.columns) {
        for (; column_ >= matrix.columns; column_ -= matrix.columns) ++row_;
      } else {
        column_ = 0;
        ++row_;
      }
      if (row_ < matrix.rows) continue;
      row_ = column_ = 0;
      left_ = left_.subspan(1);
    }
  }

 private:
  std::span<const Matrix> left_;
  int64_t run_;
  int64_t row_ = 0;
  int64_t column_ = 0;
};

// Rows past `last` repeat it.
HWY_INLINE void locate(const Rows& rows, int64_t top, int64_t last, RowPointers& pointers) {
  if (top + kTileRows - 1 > last) {
    for (int64_t row = 0; row < kTileRows; ++row) pointers[row] = rows[std::min(top + row, last)];
  } else {
    for (int64_t row = 0; row < kTileRows; ++row) pointers[row] = rows[top + row];
  }
}

// A tile's rows of `a` stay in L1 while all of `b` goes by.
void multiply(const Product& product) {
  // Rows are fetched far enough ahead for memory to answer, however little work each one is.
  constexpr int64_t kWorkAhead = 4096;
  int64_t depth = 1;
  for (const Segment& segment : product.segments) depth += segment.length;
  const int64_t distance = std::min<int64_t>(ceil_div(kWorkAhead, depth * product.columns), 6) * kTileRows;

  const int64_t last = product.rows - 1;
  Lookahead lookahead(product);
  Tile tile;
  for (int64_t top = 0; top < product.rows;) {
    const int64_t left = product.rows - top;
    // Two tiles share a short remainder, since few rows cannot hide the latency of their sums.
    const int64_t height = left <= kTileRows ? left : std::min(kTileRows, (left + 1) / 2);
    locate(product.a, top, last, tile.a);
    locate(product.c, top, last, tile.c);
    locate(product.c, top + distance, last, tile.c_ahead);
    if (top == 0 || product.upcoming.empty()) locate(product.a, top + distance, last, tile.ahead);
    tile.b = product.b.data;
    for (tile.column = 0; tile.column < product.columns; tile.column += kWidth, tile.b += product.b.panel_stride) {
      lookahead.advance(tile);
      const int64_t width = std::min(kWidth, product.columns - tile.column);
      if (width % kLanes == 0) {
        kTiles[(height - 1) * kMaxVectors + (width - 1) / kLanes](product, tile);
      } else {
        multiply_edge(product, tile, height, width);
      }
    }
    top += height;
  }
}

// to[row][column] = from[column][row], for a square of four.
HWY_INLINE void transpose_four(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
#if HWY_TARGET == HWY_SCALAR
  for (int i = 0; i < 16; ++i) to[i / 4 * to_stride + i % 4] = from[i % 4 * from_stride + i / 4];
#else
  constexpr hn::FixedTag<float, 4> kFour;
  const auto a = hn::LoadU(kFour, from);
  const auto b = hn::LoadU(kFour, from + from_stride);
  const auto c = hn::LoadU(kFour, from + 2 * from_stride);
  const auto d = hn::LoadU(kFour, from + 3 * from_stride);
  const auto ac_low = hn::InterleaveLower(kFour, a, c);
  const auto bd_low = hn::InterleaveLower(kFour, b, d);
  const auto ac_high = hn::InterleaveUpper(kFour, a, c);
  const auto bd_high = hn::InterleaveUpper(kFour, b, d);
  hn::StoreU(hn::InterleaveLower(kFour, ac_low, bd_low), kFour, to);
  hn::StoreU(hn::InterleaveUpper(kFour, ac_low, bd_low), kFour, to + to_stride);
  hn::StoreU(hn::InterleaveLower(kFour, ac_high, bd_high), kFour, to + 2 * to_stride);
  hn::StoreU(hn::InterleaveUpper(kFour, ac_high, bd_high), kFour, to + 3 * to_stride);
#endif
}

// Packs into one panel, from columns that are not side by side.
void pack_strided(const Matrix& from, float* to, int64_t to_stride) {
  const int64_t stride = from.column_stride;
  const int64_t square_rows = !from.at.offsets && from.at.stride == 1 ? from.rows / 4 * 4 : 0;
  const int64_t square_columns = from.columns / 4 * 4;
  for (int64_t column = 0; column < square_columns; column += 4) {
    const float* source = from.at.origin + column * stride;
    for (int64_t row = 0; row < square_rows; row += 4) {
      transpose_four(source + row, stride, to + row * to_stride + column, to_stride);
    }
  }
  for (int64_t row = square_columns == from.columns ? square_rows : 0; row < from.rows; ++row) {
    const float* source = from.at[row];
    for (int64_t column = row < square_rows ? square_columns : 0; column < from.columns; ++column) {
      to[row * to_stride + column] = source[column * stride];
    }
  }
}

void pack(const Matrix& from, const Panels& to, int64_t first_column) {
  constexpr int64_t kBand = 8;  // Rows that are read side by side.
  const int64_t band = from.column_stride == 1 ? kBand : from.rows;
  const int64_t to_stride = to.row_stride;
  const int64_t first_skip = first_column % to.width;
  float* const first_panel = to.data + to.offset(first_column - first_skip);
  for (int64_t top = 0; top < from.rows; top += band) {
    const int64_t height = std::min(band, from.rows - top);
    const float* sources[kBand];
    for (int64_t row = 0; row < std::min(height, kBand); ++row) sources[row] = from.at[top + row];
    float* panel = first_panel + top * to_stride;
    for (int64_t column = 0, skip = first_skip; column < from.columns; skip = 0, panel += to.panel_stride) {
      const int64_t width = std::min(to.width - skip, from.columns - column);
      if (from.column_stride != 1) {
        const Rows corner = from.at.shifted(column * from.column_stride);
        pack_strided({corner, height, width, from.column_stride}, panel + skip, to_stride);
      } else if (width == kLineFloats) {
        for (int64_t row = 0; row < height; ++row) {
          copy(sources[row] + column, kLineFloats, panel + row * to_stride + skip);
        }
      } else {
        for (int64_t row = 0; row < height; ++row) copy(sources[row] + column, width, panel + row * to_stride + skip);
      }
      column += width;
    }
  }
}

}  // namespace

Gemm target_gemm() { return {kLanes, kWidth, multiply, pack}; }

}  // namespace traind::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace traind::cpu {

HWY_EXPORT(target_gemm);

Gemm gemm() { return HWY_DYNAMIC_DISPATCH(target_gemm)(); }

}  // namespace traind::cpu
#endif
