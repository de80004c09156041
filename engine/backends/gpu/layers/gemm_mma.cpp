// The host side of kernels/gemm_mma.cuh and gemm_mma_block.cuh.

#include "embedded/gemm_mma.h"

#include <fmt/core.h>

#include "embedded/gemm_mma_block.h"
#include "engine/backends/gpu/layers/carried.h"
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

// What is to run, and on what.
struct Task {
  const Launch& launch;
  const Product& product;
  const Carried& carried;
  const DeviceInfo& device;
  MatrixFamily family;
};

// What a multiprocessor has for its blocks together.
int64_t shared_bytes_of(const DeviceInfo& device, MatrixFamily family) {
  if (family != MatrixFamily::kNvidia) return (family == MatrixFamily::kCdna ? 64 : 128) << 10;
  if (device.architecture == "sm_80") return 164 << 10;
  return (device.architecture == "sm_90" || device.architecture.starts_with("sm_10") ? 228 : 100) << 10;
}

// The floats of an epilogue's accumulators for one result.
int64_t accumulator_floats(const Carried& carried) {
  int64_t floats = 0;
  if (!carried.epilogue) return floats;
  for (const Store& store : carried.epilogue->step->launch.get<FusedKernel>().stores) {
    floats += store.reduction == Reduction::kNone ? 0 : store.reduction == Reduction::kMoments ? 3 : 1;
  }
  return floats;
}

// An estimate for a thread with this many sums. The gates hold it against the compilers.
int64_t registers_for(const Task& task, int sums) {
  constexpr int64_t kForFragmentsAndAddresses = 88;
  constexpr int64_t kForLargeFragments = 48;
  constexpr int64_t kForNarrowLoads = 48;
  constexpr int64_t kForPhases = 16;
  const Carried& carried = task.carried;
  int64_t multiplying = sums + kForFragmentsAndAddresses + (task.product.is_narrow() ? kForNarrowLoads : 0);
  if (task.family == MatrixFamily::kRdna) multiplying += kForLargeFragments;
  if (carried.reduces() && !task.product.result.type.empty()) multiplying += kForPhases;
  if (carried.prologue) multiplying += carried.prologue->registers() - kPassRegisters;
  if (!carried.epilogue) return multiplying;
  multiplying += accumulator_floats(carried) * carried.epilogue->shape.width;
  return std::max(multiplying, carried.epilogue->registers() + 3 * kPassRegisters);
}

// One way to run a product, and what follows from it.
class Plan {
 public:
  Plan(const Task& task, const Tile& tile, int64_t most_splits) : tile_(tile) {
    const auto& [launch, product, carried, device, family] = task;
    const int64_t area = tile.rows * tile.columns;
    const bool is_rdna = family == MatrixFamily::kRdna;
    // RDNA's large fragments leave a lane fewer registers for sums, so more warps share a large tile.
    if (is_rdna && area >= 128 * 64) (tile.rows > tile.columns ? tile_.warps_down : tile_.warps_across) *= 2;
    threads_ = tile_.warps_down * tile_.warps_across * device.lanes;
    const int64_t registers = registers_for(task, static_cast<int>(area / threads_));
    fits_ = registers <= 256 && (!product.is_narrow() || area <= 128 * 64);

    // Only asynchronous copies gain from a third stage.
    const bool is_nvidia = family == MatrixFamily::kNvidia;
    stages_ = is_nvidia && std::max(product.left.matrix.vector, product.right.matrix.vector) > 1 ? 3 : 2;
    int64_t bytes = 2 * std::max(stages_ * (kSlice + (is_rdna ? 8 : 0)) * (tile.rows + tile.columns), area);
    if (carried.reduces()) bytes = std::max<int64_t>(bytes, threads_ * carried.epilogue->shape.width * 3 * 4);
    const int64_t by_memory = shared_bytes_of(device, family) / (bytes + (is_nvidia ? 1024 : 0));
    resident_blocks_ = std::clamp<int64_t>(std::min(512 / round_up(registers, 8), by_memory), 1, 4);

    const int64_t room = device.multiprocessors * resident_blocks_;
    tiling_ = split(product, tile.rows, tile.columns, kSlice, {room, kLeastSplitDepth, most_splits});

    // With reductions, a block takes many steps, so that there are few totals to merge.
    tiles_ = carried.samples() * ceil_div(product.columns, tile.columns);
    steps_ = product.parts * ceil_div(product.rows / carried.samples(), tile.rows);
    rounds_ = carried.reduces() ? ceil_div(steps_, std::max<int64_t>(room / tiles_, 1)) : 1;
    tiling_.blocks = tiles_ * shares();

    // Bringing an element to shared memory costs about as much as 48 multiplications, and starting and ending a step
    // about as much as four slices.
    cost_ = ceil_div(tiling_.blocks * tiling_.splits, device.multiprocessors) * rounds_ *
            (tiling_.split_depth + 4 * kSlice) * (area + 48 * (tile.rows + tile.columns));
  }

  bool fits() const { return fits_; }
  int64_t cost() const { return cost_; }

  Recipe recipe(const Task& task) const {
    const auto& [launch, product, carried, device, family] = task;
    const bool is_split = tiling_.splits > 1;
    Source source = block_source(task);
    Signature signature;
    const auto pointer = [&](bool is_used, std::string_view type, const Argument& argument) {
      return is_used ? signature.add(type, argument) : "nullptr";
    };
    const auto operand = [&, &carried = carried](int index) {
      return pointer(index != carried.made_input, "const T* __restrict__", carried.locate(input(index)));
    };
    std::string call = "run_block(" + operand(product.left_input);
    call += ", " + operand(1 - product.left_input);
    call += ", " + pointer(carried.stores_product && !is_split, "T*", carried.locate(output(0)));

    const auto declare = [&, &carried = carried](const std::string& name, const PassCode& code, const Step* step) {
      source.nest(code.definition(name), name + "::Sizes", "of_" + name, code.sizes());
      return fmt::format("{0}::Pass {0}_pass{{{1}, sizes.of_{0}}};\n", name,
                         signature.add(code, carried.compound, step));
    };
    std::string body = carried.prologue ? declare("prologue", carried.prologue->code(), carried.prologue->step)
                                        : "NoPass prologue_pass;\n";
    int64_t totals_bytes = 0;
    int64_t scratch_floats = 1;
    if (carried.epilogue) {
      PassCode code = carried.epilogue->code();
      if (carried.reduces()) {
        totals_bytes = code.share(tiles_, shares(), threads_ * carried.epilogue->shape.width / tile_.columns);
        scratch_floats = code.scratch_floats(threads_);
      }
      body += declare("epilogue", code, carried.epilogue->step);
    } else {
      body += "NoPass epilogue_pass;\n";
    }
    call += ", " + pointer(is_split || totals_bytes > 0, "float*", kWorkspace);

    source.number("kScratchFloats", scratch_floats).code(embedded::gemm_mma_block);
    source.code(
        fmt::format("RESIDENT_KERNEL(kThreads, kResidentBlocks)({}const Sizes sizes) {{\n{}{}, sizes, prologue_pass, "
                    "epilogue_pass);\n}}\n",
                    signature.declarations, body, call));
    Recipe recipe = SplitResult(launch, tiling_.splits).recipe(source, tiling_.blocks, threads_);
    recipe.dispatches.front().arguments = std::move(signature.arguments);
    if (is_split) recipe.dispatches.back().arguments = {kWorkspace, carried.locate(output(0))};
    recipe.workspace_bytes += totals_bytes;
    return recipe;
  }

 private:
  int64_t shares() const { return ceil_div(steps_, rounds_); }

  // All that gemm_mma_block.cuh needs, but for what depends on the passes' code.
  Source block_source(const Task& task) const {
    const auto& [launch, product, carried, device, family] = task;
    Source source = tiled_source(launch, product, tiling_);
    source.index("sample_rows", product.rows / carried.samples()).radix("channels", product.columns);
    source.radix("shares", shares()).index("steps", steps_).index("rounds", rounds_);
    source.number("kResultVector", product.result.vector).number("kResidentBlocks", resident_blocks_);
    source.number("kWarpsDown", tile_.warps_down).number("kWarpsAcross", tile_.warps_across);
    source.number("kStages", stages_).flag("kIsSplit", tiling_.splits > 1);
    source.flag("kMakesLeft", carried.made_input == product.left_input);
    source.flag("kMakesRight", carried.made_input == 1 - product.left_input);
    source.flag("kHasEpilogue", carried.epilogue.has_value()).flag("kReduces", carried.reduces());
    source.flag("kStoresProduct", carried.stores_product);
    add_mma(source, family, launch.inputs[0].dtype).code(embedded::gemm_mma);
    return source;
  }

  Tile tile_;
  int threads_;
  bool fits_;  // Whether all that a thread holds fits in its registers.
  int stages_;
  int64_t resident_blocks_;
  Tiling tiling_;
  int64_t tiles_;  // Of columns, in all samples. See gemm_mma_block.cuh for the next two.
  int64_t steps_;
  int64_t rounds_;
  int64_t cost_;  // An estimate of the busiest multiprocessor's time, in multiplications.
};

std::optional<Plan> best_plan(const Task& task, int64_t most_splits) {
  std::optional<Plan> best;
  for (const Tile& tile : kTiles) {
    const Plan plan(task, tile, most_splits);
    if (plan.fits() && (!best || plan.cost() < best->cost())) best = plan;
  }
  return best;
}

}  // namespace

std::optional<Recipe> gemm_mma_recipe(const Launch& launch, const DeviceInfo& device, const Product& product,
                                      MatrixFamily family, const Carried& carried) {
  constexpr int64_t kCostOfLaunches = 30'000'000;  // Some 10 us, for the pass and the sum of the splits.
  const Task task{launch, product, carried, device, family};
  const int64_t most_splits = plain_splits(product, device);  // Plans reserve the plain kernel's workspace.
  const std::optional<Plan> plan = best_plan(task, carried.epilogue ? 1 : most_splits);
  if (!plan) return std::nullopt;
  if (carried.epilogue) {
    // It needs whole sums. Where only a split depth fills the device, it cannot make up for the idle multiprocessors.
    const std::optional<Plan> bare = best_plan({launch, product, {}, device, family}, most_splits);
    if (bare && plan->cost() > 2 * bare->cost() + kCostOfLaunches) return std::nullopt;
  }
  return plan->recipe(task);
}

}  // namespace traind::gpu
