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

// A tile is the part of a product that fits in registers, and a band is a row of tiles.
struct Band {
  RowPointers a;
  RowPointers c;
  RowPointers c_ahead;  // Where a later band will store.
  const float* b;
  int64_t column;
  int64_t tiles;

  // Tile i prefetches the row ahead[i] or, with `prefetches_more`, the i-th six rows: a float of each for each term.
  const float* const* ahead;
  bool prefetches_more;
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

  // GCC ignores a request to unroll a loop that is this long.
  template <int Count>
  HWY_INLINE void add_outer_products(const float* const (&a)[Height], int64_t index, int64_t a_step, const float* b,
                                     int64_t b_step) {
    add_outer_product(a, index, b);
    if constexpr (Count > 1) add_outer_products<Count - 1>(a, index + a_step, a_step, b + b_step, b_step);
  }

  template <bool Accumulate>
  HWY_INLINE void store(const Band& band, int64_t column) {
#pragma GCC unroll 6
    for (int row = 0; row < Height; ++row) {
      float* to = const_cast<float*>(band.c[row]) + column;
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        const Vector sum = sums[row * Vectors + v];
        hn::StoreU(Accumulate ? hn::Add(sum, hn::LoadU(kTag, to + v * kLanes)) : sum, kTag, to + v * kLanes);
      }
    }
  }

  HWY_INLINE void store(const Band& band, int64_t column, bool accumulate) {
    accumulate ? store<true>(band, column) : store<false>(band, column);
  }

  Vector sums[Height * Vectors];
};

// A core that is shared with another thread runs out of issue slots before it runs out of multipliers, so every
// instruction here counts. With an AStep, both factors' strides are constants, and the sum needs no address arithmetic.
template <int Height, int Vectors, int AStep = 0>
void multiply_band(const Product& product, const Band& band) {
  const float* a[Height];
#pragma GCC unroll 6
  for (int row = 0; row < Height; ++row) a[row] = band.a[row];
  const int64_t a_step = AStep ? AStep : product.a_depth_stride;
  const int64_t b_step = AStep ? kWidth : product.b.row_stride;

  for (int64_t tile = 0; tile < band.tiles; ++tile) {
    const int64_t column = band.column + tile * kWidth;
#pragma GCC unroll 6
    for (int row = 0; row < Height; ++row) {
#pragma GCC unroll 4
      for (int at = 0; at < Vectors * kLanes; at += kLineFloats) __builtin_prefetch(band.c_ahead[row] + column + at, 1);
    }
    const float* const* ahead = band.ahead + (band.prefetches_more ? tile * kTileRows : tile);
    bool accumulate = product.accumulate;
    int64_t room = product.longest_sum;
    Sums<Height, Vectors> sums;
    sums.clear();
    for (const Segment& segment : product.segments) {
      int64_t index = segment.a_offset;
      const float* b = band.b + tile * product.b.panel_stride + segment.b_row * b_step;
      int64_t fetched = segment.a_offset;
      const auto fetch = [&] {
        __builtin_prefetch(ahead[0] + fetched, 0, 2);
        if (band.prefetches_more) {
#pragma GCC unroll 6
          for (int row = 1; row < kTileRows; ++row) __builtin_prefetch(ahead[row] + fetched, 0, 2);
        }
        fetched += kLineFloats;
      };
      for (int64_t left = segment.length; left > 0;) {
        if (room <= 0) {
          sums.store(band, column, std::exchange(accumulate, true));
          sums.clear();
          room = product.longest_sum;
        }
        const int64_t run = std::min(left, (room + kLineFloats - 1) & -kLineFloats);
        const float* const end = b + run * b_step;
        left -= run;
        room -= run;
        for (const float* const last = end - kLineFloats * b_step; b <= last;) {
          fetch();
          constexpr int kAtOnce = AStep ? kLineFloats : 4;
          for (int k = 0; k < kLineFloats; k += kAtOnce, index += kAtOnce * a_step, b += kAtOnce * b_step) {
            sums.template add_outer_products<kAtOnce>(a, index, a_step, b, b_step);
          }
        }
        if (b != end) fetch();
#pragma GCC unroll 1
        for (; b != end; index += a_step, b += b_step) sums.add_outer_product(a, index, b);
      }
    }
    sums.store(band, column, accumulate);
  }
}

using BandFunction = void (*)(const Product& product, const Band& band);

template <int... Index>
constexpr auto all_bands(std::integer_sequence<int, Index...> /*indices*/) {
  return std::array<BandFunction, sizeof...(Index)>{multiply_band<Index / kMaxVectors + 1, Index % kMaxVectors + 1>...};
}

BandFunction band_for(const Product& product, int64_t height, int64_t width) {
  static constexpr auto kBands = all_bands(std::make_integer_sequence<int, kTileRows * kMaxVectors>());
  if (height == kTileRows && width == kWidth && product.b.row_stride == kWidth) {
    if (product.a_depth_stride == 1) return multiply_band<kTileRows, kMaxVectors, 1>;
    if (product.a_depth_stride == kTileRows) return multiply_band<kTileRows, kMaxVectors, kTileRows>;
  }
  return kBands[(height - 1) * kMaxVectors + (width - 1) / kLanes];
}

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

// Multiplies the last tile of a band if it is narrow. A width that is not whole vectors goes through a padded copy.
void multiply_edge(const Product& product, const Band& band, int64_t height, int64_t width) {
  if (width % kLanes == 0) return band_for(product, height, width)(product, band);
  HWY_ALIGN float edge[kTileRows][kWidth];
  Band padded = band;
  padded.column = 0;
  for (int64_t row = 0; row < height; ++row) {
    padded.c[row] = edge[row];
    padded.c_ahead[row] += band.column;
    if (product.accumulate) copy(band.c[row] + band.column, width, edge[row]);
  }
  band_for(product, height, width)(product, padded);
  for (int64_t row = 0; row < height; ++row) copy(edge[row], width, const_cast<float*>(band.c[row]) + band.column);
}

// Walks through a product's upcoming matrices, in runs as long as a tile's sum.
class Lookahead {
 public:
  explicit Lookahead(const Product& product)
      : left_(product.upcoming), run_(product.segments.empty() ? 1 : product.segments[0].length) {
    for (const Matrix& matrix : left_) {
      runs_left_ += is_dense(matrix) ? ceil_div(matrix.rows * matrix.columns, run_)
                                     : matrix.rows * ceil_div(matrix.columns, run_);
    }
  }

  int64_t runs_left() const { return runs_left_; }

  // Returns the start of the next run, or `otherwise` once there are no more.
  const float* next(const float* otherwise) {
    if (left_.empty()) return otherwise;
    const Matrix& matrix = left_.front();
    const float* const start = matrix.at[row_] + column_;
    --runs_left_;
    column_ += run_;
    if (column_ >= (is_dense(matrix) ? matrix.rows * matrix.columns : matrix.columns)) {
      column_ = 0;
      if (is_dense(matrix) || ++row_ == matrix.rows) {
        row_ = 0;
        left_ = left_.subspan(1);
      }
    }
    return start;
  }

 private:
  static bool is_dense(const Matrix& matrix) { return !matrix.at.offsets && matrix.at.stride == matrix.columns; }

  std::span<const Matrix> left_;
  int64_t run_;
  int64_t runs_left_ = 0;
  int64_t row_ = 0;
  int64_t column_ = 0;
};

// Sets the pointers to the rows from `top`. Rows past `last` are clamped to `last`.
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

  constexpr int64_t kMostTiles = 32;  // In one call.
  const int64_t last = product.rows - 1;
  const int64_t whole_tiles = product.columns / kWidth;
  const int64_t all_tiles = ceil_div(product.columns, kWidth);
  Lookahead lookahead(product);
  std::array<const float*, kMostTiles * kTileRows> ahead;
  Band band;
  band.ahead = ahead.data();
  for (int64_t top = 0; top < product.rows;) {
    const int64_t left = product.rows - top;
    // Two tiles share a short remainder, since few rows cannot hide the latency of their sums.
    const int64_t height = left <= kTileRows ? left : std::min(kTileRows, (left + 1) / 2);
    locate(product.a, top, last, band.a);
    locate(product.c, top, last, band.c);
    locate(product.c, top + distance, last, band.c_ahead);
    RowPointers later;
    if (product.upcoming.empty()) locate(product.a, top + distance, last, later);
    for (int64_t tile = 0; tile < all_tiles; tile += band.tiles) {
      band.tiles = tile < whole_tiles ? std::min(whole_tiles - tile, kMostTiles) : 1;
      band.column = tile * kWidth;
      band.b = product.b.data + tile * product.b.panel_stride;
      if (product.upcoming.empty()) {
        band.prefetches_more = tile == 0 && band.tiles < kTileRows;
        std::fill_n(ahead.begin(), band.prefetches_more ? band.tiles * kTileRows : band.tiles, band.a[0]);
        if (tile == 0) std::ranges::copy(later, ahead.begin());
      } else {
        band.prefetches_more = lookahead.runs_left() > ceil_div(left, kTileRows) * all_tiles;
        std::generate_n(ahead.begin(), band.prefetches_more ? band.tiles * kTileRows : band.tiles,
                        [&] { return lookahead.next(band.b); });
      }
      if (tile < whole_tiles) {
        band_for(product, height, kWidth)(product, band);
      } else {
        multiply_edge(product, band, height, product.columns - band.column);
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
      } else if (width == kWidth) {
        for (int64_t row = 0; row < height; ++row) {
          copy(sources[row] + column, kWidth, panel + row * to_stride + skip);
        }
      } else {
        for (int64_t row = 0; row < height; ++row) copy(sources[row] + column, width, panel + row * to_stride + skip);
      }
      column += width;
    }
  }
}

// A row's six floats are moved as eight, whose last two the next row overwrites.
void pack_bands(const Matrix& from, float* to, int64_t band_stride) {
  constexpr int64_t kMoved = 8;
  constexpr int64_t kSideBySide = 8;
  for (int64_t top = 0; top < from.rows; top += kSideBySide) {
    const int64_t height = std::min(kSideBySide, from.rows - top);
    const float* sources[kSideBySide];
    for (int64_t row = 0; row < kSideBySide; ++row) sources[row] = from.at[top + std::min(row, height - 1)];
    float* band = to + top * kTileRows;
    int64_t column = 0;
    for (; column + kMoved <= from.columns; column += kTileRows, band += band_stride) {
#pragma GCC unroll 8
      for (int64_t row = 0; row < kSideBySide; ++row) copy(sources[row] + column, kMoved, band + row * kTileRows);
    }
    for (; column < from.columns; column += kTileRows, band += band_stride) {
      const int64_t width = std::min(kTileRows, from.columns - column);
      for (int64_t row = 0; row < height; ++row) copy(sources[row] + column, width, band + row * kTileRows);
    }
  }
}

}  // namespace

Gemm target_gemm() { return {kLanes, kWidth, multiply, pack, pack_bands}; }

}  // namespace traind::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace traind::cpu {

HWY_EXPORT(target_gemm);

Gemm gemm() { return HWY_DYNAMIC_DISPATCH(target_gemm)(); }

}  // namespace traind::cpu
#endif
