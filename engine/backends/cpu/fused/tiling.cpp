#include "engine/backends/cpu/fused/tiling.h"

#include <numeric>

#include "engine/tensor/arithmetic.h"

namespace traind::cpu {
namespace {

// These limits count floats. They keep in L1 one tile of each row-invariant value and of each reduction.
constexpr int64_t kLongestRow = 1024;
constexpr int64_t kMostOfShortRows = 512;
constexpr int64_t kEnoughOfShortRows = 256;
constexpr int64_t kWorthCopying = 32;  // Shorter rows are gathered into a tile even if that takes copies.

bool rows_adjoin(const Launch& launch, const LoopNest& nest, const Tiling& tiling) {
  const auto adjoins = [&](int operand) {
    const int64_t stride = tiling.rows.strides[operand];
    return stride == 0 || (stride == tiling.columns.extent && tiling.columns.strides[operand] == 1);
  };
  for (int input = 0; input < nest.input_count; ++input) {
    if (!adjoins(input)) return false;
  }
  return std::ranges::all_of(launch.get<FusedKernel>().stores, [&](const Store& store) {
    return store.reduction != Reduction::kNone || adjoins(nest.output_operand(store.output));
  });
}

int64_t rows_for_full_strips(int64_t columns, int64_t strip_size) {
  int64_t rows = strip_size / std::gcd(columns, strip_size);
  while (rows > 1 && rows * columns > kMostOfShortRows) rows /= 2;
  return rows * std::max<int64_t>(1, kEnoughOfShortRows / (rows * columns));
}

}  // namespace

Tiling::Tiling(const Launch& launch, const LoopNest& nest, int64_t strip_size) : planes(nest.loops) {
  // Takes the innermost loop that matches, or makes one of extent 1.
  const auto take = [&](bool reduced) {
    const auto found = std::ranges::find(planes.rbegin(), planes.rend(), reduced, &Loop::reduced);
    if (found == planes.rend()) return Loop{1, reduced, std::vector<int64_t>(nest.operand_count)};
    Loop loop = std::move(*found);
    planes.erase(std::next(found).base());
    return loop;
  };
  columns = take(!planes.empty() && planes.back().reduced);
  rows = take(nest.result_count > 0 && !columns.reduced);
  tile_columns = std::min(columns.extent, round_up(even_block(columns.extent, kLongestRow), strip_size));
  runs_down = rows.reduced || (rows.extent > 1 && (!columns.reduced || tile_columns == columns.extent));
  if (runs_down && (columns.extent < kWorthCopying || rows_adjoin(launch, nest, *this))) {
    tile_rows = std::min(rows.extent, rows_for_full_strips(columns.extent, strip_size));
  }
}

bool Tiling::is_contiguous(int operand) const {
  return (columns.extent == 1 || columns.strides[operand] == 1) &&
         (tile_rows == 1 || rows.strides[operand] == columns.extent);
}

bool Tiling::is_uniform(int operand) const {
  return columns.strides[operand] == 0 && (tile_rows == 1 || rows.strides[operand] == 0);
}

}  // namespace traind::cpu
