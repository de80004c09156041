// The host side of kernels/gemm_mma.cuh.

#include "embedded/gemm_mma.h"

#include "embedded/gemm_mma_bare.h"
#include "engine/backends/gpu/layers/gemm.h"
#include "engine/tensor/arithmetic.h"

namespace traind::gpu {
namespace {

constexpr int64_t kSlice = 32;
constexpr int64_t kLeastSplitDepth = 8 * kSlice;

struct Tile {
  int rows;
  int columns;
  int warps_down;
  int warps_across;
};

constexpr std::array<Tile, 8> kTiles{{
    {128, 128, 2, 2},
    {128, 64, 2, 2},
    {64, 128, 2, 2},
    {128, 32, 4, 1},
    {32, 128, 1, 4},
    {64, 64, 2, 2},
    {128, 16, 4, 1},
    {32, 32, 2, 2},
}};

// What a multiprocessor has for its blocks together.
int64_t shared_bytes_of(const DeviceInfo& device, MatrixFamily family) {
  if (family != MatrixFamily::kNvidia) return (family == MatrixFamily::kCdna ? 64 : 128) << 10;
  if (device.architecture == "sm_80") return 164 << 10;
  return (device.architecture == "sm_90" || device.architecture.starts_with("sm_10") ? 228 : 100) << 10;
}

// One way to run a product, and what follows from it.
class Plan {
 public:
  Plan(const Tile& tile, const Product& product, const DeviceInfo& device, MatrixFamily family, int64_t most_splits)
      : tile_(tile) {
    // RDNA's fragments are twice as large as the others', which leaves its lanes no room for 128 sums.
    if (family == MatrixFamily::kRdna && tile.rows * tile.columns == 128 * 128) tile_.warps_across *= 2;
    threads_ = tile_.warps_down * tile_.warps_across * device.lanes;
    const int sums = tile.rows * tile.columns / threads_;
    const bool is_nvidia = family == MatrixFamily::kNvidia;
    fits_ = !product.is_narrow() || tile.rows * tile.columns <= 128 * 64;

    // Only asynchronous copies gain from a third stage.
    stages_ = is_nvidia && std::max(product.left.matrix.vector, product.right.matrix.vector) > 1 ? 3 : 2;
    const int64_t elements = std::max<int64_t>(stages_ * kSlice * (tile.rows + tile.columns), tile.rows * tile.columns);
    const int64_t by_memory = shared_bytes_of(device, family) / (2 * elements + (is_nvidia ? 1024 : 0));
    // Two, three and four blocks leave a thread 255, 168 and 128 registers.
    const int by_registers = (sums > 64 ? 2 : sums > 32 ? 3 : 4) - (product.is_narrow() ? 1 : 0);
    resident_blocks_ = std::min<int64_t>(by_memory, by_registers);

    tiling_ = split(product, tile.rows, tile.columns, kSlice,
                    {device.multiprocessors * resident_blocks_, kLeastSplitDepth, most_splits});
    // Bringing an element to shared memory costs about as much as 48 multiplications, and starting and ending a block
    // about as much as four slices.
    cost_ = ceil_div(tiling_.blocks * tiling_.splits, device.multiprocessors) * (tiling_.split_depth + 4 * kSlice) *
            (tile.rows * tile.columns + 48 * (tile.rows + tile.columns));
  }

  bool fits() const { return fits_; }
  int64_t cost() const { return cost_; }

  Recipe recipe(const Launch& launch, const Product& product, MatrixFamily family) const {
    Source source = tiled_source(launch, product, tiling_);
    source.number("kResultVector", product.result.vector).number("kResidentBlocks", resident_blocks_);
    source.number("kWarpsDown", tile_.warps_down).number("kWarpsAcross", tile_.warps_across);
    source.number("kStages", stages_).flag("kIsSplit", tiling_.splits > 1);
    add_mma(source, family, launch.inputs[0].dtype).code(embedded::gemm_mma).code(embedded::gemm_mma_bare);
    return tiled_recipe(launch, product, tiling_, source, threads_);
  }

 private:
  Tile tile_;
  int threads_;
  bool fits_;  // Whether its sums and its loads fit in registers.
  int stages_;
  int64_t resident_blocks_;
  Tiling tiling_;
  int64_t cost_;  // An estimate of the busiest multiprocessor's time, in multiplications.
};

}  // namespace

Recipe gemm_mma_recipe(const Launch& launch, const DeviceInfo& device, const Product& product, MatrixFamily family) {
  std::vector<Plan> plans;
  const int64_t most_splits = plain_splits(product, device);  // Plans reserve the plain kernel's workspace.
  for (const Tile& tile : kTiles) {
    if (const Plan plan(tile, product, device, family, most_splits); plan.fits()) plans.push_back(plan);
  }
  return std::ranges::min(plans, {}, &Plan::cost).recipe(launch, product, family);
}

}  // namespace traind::gpu
