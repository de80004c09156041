#include <hwy/cache_control.h>

#include <limits>
#include <ranges>
#include <utility>

#include "engine/backends/cpu/fused/tile_program.h"
#include "engine/backends/cpu/kernels.h"
#include "engine/backends/cpu/threads.h"
#include "engine/tensor/arithmetic.h"

namespace traind::cpu {
namespace {

constexpr int64_t kMaxTilesPerTask = 256;   // Also bounds how many terms one float sums in a row.
constexpr int64_t kLeastForThread = 16384;  // With fewer elements, waking a thread costs more than it saves.
constexpr int64_t kAmpleForTask = 65536;
constexpr int64_t kPrefetchFloats = 512;  // How much memory arrives within the latency of one request.
constexpr int64_t kSpareSlots = 3;        // For a Partial, and for the squares of moments.

// The tasks are planes x blocks across x chunks along. Each reduced plane and chunk has partial results of its own, and
// these are merged in a fixed order, so the bits do not depend on how the threads are timed.
class FusedCpuKernel final : public CpuKernel {
 public:
  explicit FusedCpuKernel(const Launch& launch)
      : launch_(&launch),
        nest_(launch),
        tiling_(launch, nest_, machine_.strip_size),
        wanted_tasks_(tasks_for(launch.get<FusedKernel>().domain.count(), kLeastForThread, kAmpleForTask)),
        scratch_floats_((kSpareSlots + most_slots(launch)) * slot_size(tiling_)),
        blocks_(ceil_div(tiling_.across().extent, tiling_.tile_across())),
        tiles_along_(ceil_div(tiling_.along().extent, tiling_.tile_along())) {
    for (const Loop& loop : tiling_.planes) {
      planes_ *= loop.extent;
      if (loop.reduced) reduced_planes_ *= loop.extent;
    }
    chunks_ = std::min(tiles_along_,
                       std::max(ceil_div(tiles_along_, kMaxTilesPerTask), ceil_div(wanted_tasks_, planes_ * blocks_)));
    for (const Store& store : launch.get<FusedKernel>().stores) {
      if (store.reduction != Reduction::kNone) result_arrays_ += store.reduction == Reduction::kMoments ? 2 : 1;
    }
  }

  int64_t workspace_bytes() const override {
    return (scratch_floats_ * threads() + (parts() - 1) * result_arrays_ * nest_.result_count) * size_of(DType::kF32);
  }

  void prepare() override {
    program_ = compile_tiles(*std::exchange(launch_, nullptr), nest_, tiling_, machine_.strip_size);
    int64_t array = 0;
    for (const auto& [store, offset, dtype] : program_.reductions) {
      reductions_.push_back({store, offset, array, ops_.reducer(store.reduction)});
      array += reductions_.back().is_moments() ? 2 : 1;
    }
  }

  void run(const Addresses& addresses) override {
    for_each_task(
        planes_ * blocks_ * chunks_, [&](int64_t task, int thread) { run_task(addresses, task, thread); },
        threads() > 1);
    for (const Reducing& reduction : reductions_) finish(addresses, reduction);
  }

 private:
  struct Reducing {
    Store store;
    int32_t offset;  // Where the reduction's tiles start in scratch memory.
    int64_t array;   // The index of the reduction's first array among a part's results.
    Reducer reducer;

    bool is_moments() const { return store.reduction == Reduction::kMoments; }
  };

  // Where a thread is.
  struct Cursor {
    Cursor(const Addresses& addresses, float* scratch, int operands) : addresses(addresses), scratch(scratch) {
      std::fill_n(offsets.begin(), operands, 0);
    }

    const Addresses& addresses;
    float* scratch;
    int64_t part = 0;
    int64_t rows = 0;
    int64_t columns = 0;
    std::array<int64_t, kMaxOperands> offsets;
    std::array<Stream, kMaxOperands> streams;
  };

  int threads() const { return wanted_tasks_ > 1 ? thread_count() : 1; }
  int64_t parts_per_plane() const { return tiling_.accumulates() ? chunks_ : 1; }
  int64_t parts() const { return reduced_planes_ * parts_per_plane(); }

  // The positions along the tasks' loop that a chunk covers.
  Range chunk_range(int64_t chunk) const {
    const auto [first, last] = part_of(tiles_along_, chunks_, chunk);
    return {first * tiling_.tile_along(), std::min(last * tiling_.tile_along(), tiling_.along().extent)};
  }

  // Part 0 is the outputs themselves.
  Partial partial(const Addresses& addresses, const Reducing& reduction, int64_t part) const {
    const int output = reduction.store.output;
    if (part == 0) return {addresses.output(output), addresses.output(output + reduction.is_moments())};
    float* start = reinterpret_cast<float*>(addresses.workspace) + scratch_floats_ * threads() +
                   ((part - 1) * result_arrays_ + reduction.array) * nest_.result_count;
    return {start, start + nest_.result_count};
  }

  Partial results_at(const Cursor& cursor, const Reducing& reduction) const {
    return partial(cursor.addresses, reduction, cursor.part) +
           cursor.offsets[nest_.output_operand(reduction.store.output)];
  }

  void move(Cursor& cursor, const Loop& loop, int64_t steps) const {
    for (int operand = 0; operand < nest_.operand_count; ++operand) {
      cursor.offsets[operand] += steps * loop.strides[operand];
    }
  }

  // Moves the cursor to a plane, and returns that plane's number among those that reduce to the same results.
  int64_t enter_plane(Cursor& cursor, int64_t plane) const {
    int64_t reduced_plane = 0;
    for (const Loop& loop : tiling_.planes | std::views::reverse) {
      const int64_t position = plane % loop.extent;
      plane /= loop.extent;
      move(cursor, loop, position);
      if (loop.reduced) reduced_plane = reduced_plane * loop.extent + position;
    }
    return reduced_plane;
  }

  void open_streams(Cursor& cursor) const {
    const int64_t tiles_ahead = ceil_div(kPrefetchFloats, tiling_.tile_size());
    Stream* stream = cursor.streams.data();
    for (const auto& [operand, prefetch] : program_.streams) {
      std::byte* start = operand < nest_.input_count ? cursor.addresses.inputs[operand]
                                                     : cursor.addresses.outputs[operand - nest_.input_count];
      const int64_t stride = tiling_.along().strides[operand] * tiling_.tile_along();
      *stream++ = {reinterpret_cast<float*>(start) + cursor.offsets[operand], stride,
                   prefetch ? tiles_ahead * stride : 0};
    }
  }

  void run_task(const Addresses& addresses, int64_t task, int thread) const {
    // Blocks vary fastest, so that a thread's tasks cover one stretch of memory.
    const int64_t across = task % blocks_ * tiling_.tile_across();
    const int64_t chunk = task / blocks_ % chunks_;
    const auto [begin, end] = chunk_range(chunk);

    Cursor cursor(addresses, reinterpret_cast<float*>(addresses.workspace) + thread * scratch_floats_,
                  nest_.operand_count);
    cursor.part = enter_plane(cursor, task / blocks_ / chunks_) * parts_per_plane() + chunk % parts_per_plane();
    move(cursor, tiling_.across(), across);
    move(cursor, tiling_.along(), begin);
    open_streams(cursor);
    (tiling_.runs_down ? cursor.columns : cursor.rows) =
        std::min(tiling_.tile_across(), tiling_.across().extent - across);

    // The whole tiles, then a short one.
    for (int64_t at = begin; at < end;) {
      const int64_t extent = std::min(tiling_.tile_along(), end - at);
      const int64_t tiles = (end - at) / extent;
      (tiling_.runs_down ? cursor.rows : cursor.columns) = extent;
      if (at == begin) run_stage(cursor, program_.per_task, {});
      if (tiling_.accumulates()) clear_accumulators(cursor);
      run_tiles(cursor, tiles);
      if (tiling_.accumulates()) fold_accumulators(cursor, tiles, at - begin);
      at += tiles * extent;
    }
    if (program_.bypasses_caches) hwy::FlushStream();
  }

  void run_tiles(Cursor& cursor, int64_t tiles) const {
    const std::span streams(cursor.streams.data(), program_.streams.size());
    const bool reduces_rows = !reductions_.empty() && !tiling_.accumulates();
    const bool needs_help = reduces_rows || !program_.per_tile.gathers.empty() || !program_.scatters.empty();
    const int64_t at_once = needs_help ? 1 : tiles;
    for (int64_t tile = 0; tile < tiles; tile += at_once) {
      run_stage(cursor, program_.per_tile, {.streams = streams, .tiles = at_once, .tiles_before = tile});
      for (const auto& [store, offset, dtype] : program_.scatters) {
        const int operand = nest_.output_operand(store.output);
        ops_.scatter(cursor.scratch + offset, view(cursor, operand), dtype, cursor.addresses.outputs[store.output]);
      }
      for (const Reducing& reduction : std::span(reductions_).first(reduces_rows ? reductions_.size() : 0)) {
        reduction.reducer.along_rows(cursor.scratch + reduction.offset, cursor.rows, cursor.columns,
                                     results_at(cursor, reduction));
      }
      move(cursor, tiling_.along(), at_once * tiling_.tile_along());
    }
  }

  TileView view(const Cursor& cursor, int operand) const {
    const int64_t offset = cursor.offsets[operand];
    if (tiling_.is_contiguous(operand)) return {offset, 1, cursor.rows * cursor.columns, 0, 1};
    return {offset, cursor.rows, cursor.columns, tiling_.rows.strides[operand], tiling_.columns.strides[operand]};
  }

  void run_stage(const Cursor& cursor, const Stage& stage, Sweep sweep) const {
    sweep.program = stage.operations.data();
    sweep.scratch = cursor.scratch;
    sweep.tile_size = cursor.rows * cursor.columns;
    const int64_t strip = std::min(sweep.tile_size, machine_.strip_size);
    for (const Gather& gather : stage.gathers) {
      float* to = cursor.scratch + gather.to.offset;
      if (gather.leaf == ScalarOp::kConstant) {
        std::fill_n(to, strip, gather.constant);
        continue;
      }
      const TileView from = gather.to.base == Place::kStrip ? TileView{cursor.offsets[gather.operand], 1, strip}
                                                            : view(cursor, gather.operand);
      if (gather.leaf == ScalarOp::kIndex) {
        ops_.write_positions(from, to);
      } else {
        ops_.gather(gather.dtype, cursor.addresses.inputs[gather.operand], from, to);
      }
    }
    if (!stage.operations.empty()) machine_.run(sweep);
  }

  void clear_accumulators(const Cursor& cursor) const {
    for (const Reducing& reduction : reductions_) {
      const float start = reduction.store.reduction == Reduction::kMax ? -std::numeric_limits<float>::infinity() : 0;
      std::fill_n(cursor.scratch + reduction.offset, slot_size(tiling_) * (reduction.is_moments() ? 2 : 1), start);
    }
  }

  // Adds accumulators that have seen `depth` tiles to the task's results, which have seen `seen` values each.
  void fold_accumulators(const Cursor& cursor, int64_t depth, int64_t seen) const {
    const int64_t slot = slot_size(tiling_);
    const auto fold = tiling_.runs_down ? &Reducer::down_columns : &Reducer::along_rows;
    const int64_t results = tiling_.runs_down ? cursor.columns : cursor.rows;
    float* spare = cursor.scratch + scratch_floats_ - kSpareSlots * slot;
    for (const Reducing& reduction : reductions_) {
      const float* tile = cursor.scratch + reduction.offset;
      const Partial total = results_at(cursor, reduction);
      const Partial block = seen == 0 ? total : Partial{spare, spare + slot};
      (reduction.reducer.*fold)(tile, cursor.rows, cursor.columns, block);
      if (reduction.is_moments()) {  // The spread between the accumulators' means, and that within each.
        float* within = spare + 2 * slot;
        (ops_.reducer(Reduction::kSum).*fold)(tile + slot, cursor.rows, cursor.columns, {within, within});
        for (int64_t i = 0; i < results; ++i) block.second[i] = block.second[i] * static_cast<float>(depth) + within[i];
      }
      if (seen > 0)
        reduction.reducer.merge(total, seen, block, depth * cursor.rows * cursor.columns / results, results);
    }
  }

  void finish(const Addresses& addresses, const Reducing& reduction) const {
    const Partial total = partial(addresses, reduction, 0);
    int64_t seen = 0;
    for (int64_t part = 0; part < parts(); ++part) {
      const auto [begin, end] = tiling_.accumulates() ? chunk_range(part % chunks_) : Range{0, tiling_.columns.extent};
      if (part > 0) {
        reduction.reducer.merge(total, seen, partial(addresses, reduction, part), end - begin, nest_.result_count);
      }
      seen += end - begin;
    }
    if (!reduction.is_moments()) return;
    for (float& squares : std::span(total.second, nest_.result_count)) squares /= static_cast<float>(seen);
  }

  const Launch* launch_;  // Null once the kernel is prepared.
  Machine machine_ = machine();
  VectorOps ops_ = vector_ops();
  LoopNest nest_;
  Tiling tiling_;
  int64_t wanted_tasks_;
  int64_t scratch_floats_;  // For each thread.
  int64_t blocks_;
  int64_t tiles_along_;
  int64_t planes_ = 1;
  int64_t reduced_planes_ = 1;
  int64_t chunks_;
  int64_t result_arrays_ = 0;
  TileProgram program_;
  std::vector<Reducing> reductions_;
};

}  // namespace

KernelPtr make_fused(const Launch& launch) { return std::make_unique<FusedCpuKernel>(launch); }

}  // namespace traind::cpu
