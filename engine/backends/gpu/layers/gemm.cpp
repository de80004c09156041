#include "engine/backends/gpu/layers/gemm.h"

#include <fmt/core.h>

#include "embedded/gemm.h"
#include "embedded/matrix.h"
#include "engine/tensor/arithmetic.h"

namespace traind::gpu {
namespace {

constexpr int kMostSums = 64;  // The most accumulators in a thread.
constexpr int64_t kSlice = 16;
constexpr int64_t kLeastSplitDepth = 8 * kSlice;

// A multiprocessor is kept busy by this many threads. As a thread has at most 64 sums, and splits only fill idle
// threads, the workspace is at most 128 KiB a multiprocessor.
constexpr int kBusyThreads = 512;

struct Tile {
  int sums() const { return thread_rows * thread_columns; }
  int threads() const { return rows * columns / sums(); }

  int rows;
  int columns;
  int thread_rows;
  int thread_columns;
};

constexpr std::array<Tile, 8> kTiles{{
    {128, 128, 8, 8},
    {128, 64, 8, 8},
    {64, 128, 8, 8},
    {128, 32, 8, 4},
    {32, 128, 4, 8},
    {64, 64, 8, 4},
    {128, 16, 4, 4},
    {32, 32, 4, 4},
}};

struct Plan {
  Tile tile;
  Tiling tiling;
  int64_t cost;  // An estimate of the busiest multiprocessor's time, in multiplications.
};

// The blocks that the compiler must fit on a multiprocessor. Threads that load many values each get more registers.
int resident_blocks(const Tile& tile, const Product& product) {
  const bool loads_many = product.is_narrow() || (tile.sums() == kMostSums && tile.threads() < 256);
  return (loads_many ? kBusyThreads * 3 / 4 : kBusyThreads) / tile.threads();
}

Plan plan_with(const Tile& tile, const Product& product, const DeviceInfo& device) {
  const Tiling tiling = split(product, tile.rows, tile.columns, kSlice,
                              {device.multiprocessors * resident_blocks(tile, product), kLeastSplitDepth});

  // Bringing an element to shared memory and reading it there costs about as much as 24 multiplications, and starting
  // and ending a block about as much as two slices.
  const int64_t step_cost = tile.rows * tile.columns + 24 * (tile.rows + tile.columns);
  const int64_t waves = ceil_div(tiling.blocks * tiling.splits, device.multiprocessors);
  return {tile, tiling, waves * (tiling.split_depth + 2 * kSlice) * step_cost};
}

// On NVIDIA's GPUs, two blocks of the largest tile leave a thread 128 registers, and it then spills its prefetch.
bool fits_in_registers(const Tile& tile, const Product& product, const DeviceInfo& device) {
  if (tile.sums() < kMostSums) return true;
  return !product.is_narrow() && (tile.threads() < 256 || !device.architecture.starts_with("sm_"));
}

Plan best_plan(const Product& product, const DeviceInfo& device) {
  std::vector<Plan> plans;
  for (const Tile& tile : kTiles) {
    if (fits_in_registers(tile, product, device)) plans.push_back(plan_with(tile, product, device));
  }
  return std::ranges::min(plans, {}, &Plan::cost);
}

// With the most sums in its registers, a thread has room to prefetch only 32 bytes of depth.
int64_t slice_of(const Tile& tile, DType dtype) { return tile.sums() == kMostSums ? 32 / size_of(dtype) : kSlice; }

void define_matrix(Source& source, std::string_view name, const Matrix& matrix) {
  if (!matrix.type.empty()) {
    source.type(name, matrix.type);
    return;
  }
  const std::string strides = fmt::format("strides_of_{}", name);
  source.indices(strides, {{"row", matrix.row_stride}, {"column", matrix.column_stride}, {"part", matrix.part_stride}});
  source.type(name, fmt::format("Strided<&Sizes::{}, {}>", strides, matrix.column_stride == 1));
}

void define_operand(Source& source, std::string_view name, const Operand& operand) {
  define_matrix(source, name, operand.matrix);
  source.number(fmt::format("k{}Vector", name), operand.matrix.vector);
  source.flag(fmt::format("k{}DepthIsColumns", name), operand.depth_is_columns);
}

}  // namespace

int matrix_vector(DType dtype, std::initializer_list<int64_t> counts) {
  const int vector = widest_vector(dtype, counts);
  return vector == widest_vector(dtype, {}) ? vector : 1;
}

Matrix strided_matrix(const View& view, int64_t columns, int64_t row_stride, int64_t column_stride,
                      int64_t part_stride) {
  const int vector = matrix_vector(view.dtype, {view.layout.offset, columns, row_stride, part_stride});
  return {{}, column_stride == 1 ? vector : 1, row_stride, column_stride, part_stride};
}

Source gemm_source(const Launch& launch) { return Source(launch).code(embedded::matrix); }

Tiling split(const Product& product, int rows, int columns, int64_t slice, const SplitLimits& limits) {
  const int64_t blocks = product.parts * ceil_div(product.rows, rows) * ceil_div(product.columns, columns);
  const int64_t wanted = std::min({limits.blocks / blocks, product.depth / limits.least_depth, limits.splits});
  const int64_t split_depth = round_up(ceil_div(product.depth, std::max<int64_t>(wanted, 1)), slice);
  return {rows, columns, slice, blocks, split_depth, ceil_div(product.depth, split_depth)};
}

int64_t plain_splits(const Product& product, const DeviceInfo& device) {
  return best_plan(product, device).tiling.splits;
}

Source tiled_source(const Launch& launch, const Product& product, const Tiling& tiling) {
  Source source = product.source;
  source.index("rows", product.rows).index("columns", product.columns).index("depth", product.depth);
  source.radix("row_tiles", ceil_div(product.rows, tiling.rows)).radix("parts", product.parts);
  source.radix("column_tiles", ceil_div(product.columns, tiling.columns));
  source.index("splits", tiling.splits).index("split_depth", tiling.split_depth);
  source.index("result_count", launch.outputs[0].layout.shape.count());
  source.code(
      fmt::format("DEVICE Index depth_of(const Sizes& sizes, Index part) {{ return {}; }}\n", product.depth_of_part));
  define_operand(source, "Left", product.left);
  define_operand(source, "Right", product.right);
  define_matrix(source, "Result", product.result);
  source.number("kTileRows", tiling.rows).number("kTileColumns", tiling.columns).number("kSlice", tiling.slice);
  return source;
}

Recipe tiled_recipe(const Launch& launch, const Product& product, const Tiling& tiling, const Source& source,
                    int threads) {
  Recipe recipe = SplitResult(launch, tiling.splits).recipe(source, tiling.blocks, threads);
  std::vector<Argument>& arguments = recipe.dispatches.front().arguments;
  std::swap(arguments[0], arguments[product.left_input]);
  return recipe;
}

Recipe gemm_recipe(const Launch& launch, const DeviceInfo& device, const Product& product) {
  auto [tile, tiling, cost] = best_plan(product, device);
  tiling.slice = slice_of(tile, launch.inputs[0].dtype);
  Source source = tiled_source(launch, product, tiling);
  source.number("kResultVector", std::min(product.result.vector, tile.thread_columns));
  source.number("kResidentBlocks", resident_blocks(tile, product));
  source.number("kThreadRows", tile.thread_rows).number("kThreadColumns", tile.thread_columns);
  return tiled_recipe(launch, product, tiling, source.code(embedded::gemm), tile.threads());
}

}  // namespace traind::gpu
