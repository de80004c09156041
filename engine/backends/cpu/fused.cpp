#include <ranges>

#include "engine/backends/cpu/kernels.h"
#include "engine/backends/cpu/threads.h"
#include "engine/backends/cpu/tile_program.h"
#include "engine/tensor/arithmetic.h"

namespace traind::cpu {
namespace {

constexpr int64_t kMaxTilesPerTask = 64;      // Also bounds how many terms one float sums in a row.
constexpr int64_t kParallelElements = 16384;  // Below this, waking the other threads costs more than it saves.

// How a tile of one operand lies in memory.
struct TileView {
  int64_t offset;
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  int64_t column_stride;
};

template <typename Element>
void gather(const std::byte* memory, const TileView& view, float* tile) {
  const Element* from = reinterpret_cast<const Element*>(memory) + view.offset;
  for (int64_t row = 0; row < view.rows; ++row, from += view.row_stride, tile += view.columns) {
    if (view.column_stride == 0) {
      std::fill_n(tile, view.columns, static_cast<float>(*from));
    } else if (view.column_stride == 1) {
      std::copy_n(from, view.columns, tile);
    } else {
      for (int64_t column = 0; column < view.columns; ++column) tile[column] = from[column * view.column_stride];
    }
  }
}

void scatter(const float* tile, const TileView& view, float* memory) {
  float* to = memory + view.offset;
  for (int64_t row = 0; row < view.rows; ++row, to += view.row_stride, tile += view.columns) {
    if (view.column_stride == 1) {
      std::copy_n(tile, view.columns, to);
    } else {
      for (int64_t column = 0; column < view.columns; ++column) to[column * view.column_stride] = tile[column];
    }
  }
}

void write_positions(const TileView& view, float* tile) {
  for (int64_t row = 0; row < view.rows; ++row) {
    for (int64_t column = 0; column < view.columns; ++column) {
      *tile++ = static_cast<float>(view.offset + row * view.row_stride + column * view.column_stride);
    }
  }
}

// The tasks are planes x blocks across x chunks along. Each reduced plane and chunk has partial results of its own, and
// these are merged in a fixed order, so the bits do not depend on how the threads are timed.
class FusedCpuKernel final : public CpuKernel {
 public:
  explicit FusedCpuKernel(const Launch& launch)
      : nest_(launch),
        tiling_(nest_),
        program_(launch, nest_, tiling_),
        parallel_(launch.get<FusedKernel>().domain.count() >= kParallelElements),
        blocks_(ceil_div(tiling_.across().extent, tiling_.tile_across())),
        tiles_along_(ceil_div(tiling_.along().extent, tiling_.tile_along())) {
    for (const Loop& loop : tiling_.planes) {
      planes_ *= loop.extent;
      if (loop.reduced) reduced_planes_ *= loop.extent;
    }
    const int64_t balance = parallel_ ? parts_for_balance(planes_ * blocks_) : 1;
    chunks_ = std::min(tiles_along_, round_up(ceil_div(tiles_along_, kMaxTilesPerTask), balance));
    for (const Store& store : program_.reductions) reducers_.push_back(vector_ops().reducer(store.reduction));
  }

  int64_t workspace_bytes() const override {
    const int64_t partials = std::ssize(reducers_) * (parts() - 1) * 2 * nest_.result_count;
    return (scratch_floats() * threads() + partials) * size_of(DType::kF32);
  }

  void run(const Addresses& addresses) override {
    for_each_task(
        planes_ * blocks_ * chunks_, [&](int64_t task, int thread) { run_task(addresses, task, thread); }, parallel_);
    for (int reduction = 0; reduction < std::ssize(reducers_); ++reduction) finish(addresses, reduction);
  }

 private:
  // Where a thread is.
  struct Cursor {
    const Addresses& addresses;
    float* scratch;
    int64_t rows;
    int64_t columns;
    std::array<int64_t, kMaxRegisters + 2 * kMaxFusedNodes + 1> offsets;  // By operand.
    std::array<const float*, kMaxRegisters> registers;
  };

  int threads() const { return parallel_ ? thread_count() : 1; }
  int64_t parts() const { return reduced_planes_ * chunks_; }
  int64_t scratch_floats() const { return (program_.slot_count + 2) * kTileSize; }  // Two hold a tile's Partial.

  // The positions along the tasks' loop that a chunk covers.
  Range chunk_range(int64_t chunk) const {
    const auto [first, last] = part_of(tiles_along_, chunks_, chunk);
    return {first * tiling_.tile_along(), std::min(last * tiling_.tile_along(), tiling_.along().extent)};
  }

  // Part 0 is the outputs themselves.
  Partial partial(const Addresses& addresses, int reduction, int64_t part) const {
    if (part == 0) {
      const Store& store = program_.reductions[reduction];
      return {addresses.output(store.output),
              addresses.output(store.output + (store.reduction == Reduction::kMoments))};
    }
    float* start = reinterpret_cast<float*>(addresses.workspace) + scratch_floats() * threads() +
                   (reduction * (parts() - 1) + part - 1) * 2 * nest_.result_count;
    return {start, start + nest_.result_count};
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

  void run_task(const Addresses& addresses, int64_t task, int thread) const {
    // Blocks vary fastest, so that a thread's tasks cover one stretch of memory.
    const int64_t across = task % blocks_ * tiling_.tile_across();
    const int64_t chunk = task / blocks_ % chunks_;
    const auto [begin, end] = chunk_range(chunk);

    Cursor cursor{addresses, reinterpret_cast<float*>(addresses.workspace) + thread * scratch_floats()};
    const int64_t part = enter_plane(cursor, task / blocks_ / chunks_) * chunks_ + chunk;
    move(cursor, tiling_.across(), across);
    move(cursor, tiling_.along(), begin);
    (tiling_.runs_down ? cursor.columns : cursor.rows) =
        std::min(tiling_.tile_across(), tiling_.across().extent - across);

    for (int64_t at = begin; at < end; at += tiling_.tile_along()) {
      (tiling_.runs_down ? cursor.rows : cursor.columns) = std::min(tiling_.tile_along(), end - at);
      if (at == begin) run_steps(cursor, program_.per_task);
      run_steps(cursor, program_.per_tile);
      for (int reduction = 0; reduction < std::ssize(reducers_); ++reduction)
        reduce(cursor, reduction, part, at - begin);
      for (const Store& store : program_.scatters) {
        scatter(cursor.registers[store.source], view(cursor, nest_.output_operand(store.output)),
                addresses.output(store.output));
      }
      move(cursor, tiling_.along(), tiling_.tile_along());
    }
  }

  TileView view(const Cursor& cursor, int operand) const {
    const int64_t offset = cursor.offsets[operand];
    if (tiling_.is_contiguous(operand)) return {offset, 1, cursor.rows * cursor.columns, 0, 1};
    return {offset, cursor.rows, cursor.columns, tiling_.rows.strides[operand], tiling_.columns.strides[operand]};
  }

  void run_steps(Cursor& cursor, const std::vector<TileStep>& steps) const {
    const int64_t count = cursor.rows * cursor.columns;
    auto& registers = cursor.registers;
    for (const TileStep& step : steps) {
      if (step.kind == TileStep::kAlias) {
        registers[step.result] = cursor.addresses.input(step.operand) + cursor.offsets[step.operand];
        continue;
      }
      float* result = step.slot >= 0
                          ? cursor.scratch + step.slot * kTileSize
                          : cursor.addresses.output(step.operand - nest_.input_count) + cursor.offsets[step.operand];
      if (step.kind == TileStep::kMap) {
        const auto [a, b, c] = step.arguments;
        step.function(result, registers[a], registers[b], registers[c], count);
      } else if (step.kind == TileStep::kFill) {
        std::fill_n(result, count, step.constant);
      } else if (step.kind == TileStep::kIndex) {
        write_positions(view(cursor, step.operand), result);
      } else {
        const auto function = step.dtype == DType::kF32  ? gather<float>
                              : step.dtype == DType::kU8 ? gather<uint8_t>
                                                         : gather<int32_t>;
        function(cursor.addresses.inputs[step.operand], view(cursor, step.operand), result);
      }
      registers[step.result] = result;
    }
  }

  // Adds the tile to the task's partial results, which have seen `seen` values each.
  void reduce(const Cursor& cursor, int reduction, int64_t part, int64_t seen) const {
    const Store& store = program_.reductions[reduction];
    const Reducer& reducer = reducers_[reduction];
    const Partial total =
        partial(cursor.addresses, reduction, part) + cursor.offsets[nest_.output_operand(store.output)];
    float* spare = cursor.scratch + program_.slot_count * kTileSize;
    const Partial block = seen == 0 ? total : Partial{spare, spare + kTileSize};
    const bool down = tiling_.runs_down;
    (down ? reducer.down_columns : reducer.along_rows)(cursor.registers[store.source], cursor.rows, cursor.columns,
                                                       block);
    if (seen > 0)
      reducer.merge(total, seen, block, down ? cursor.rows : cursor.columns, down ? cursor.columns : cursor.rows);
  }

  void finish(const Addresses& addresses, int reduction) const {
    const Partial total = partial(addresses, reduction, 0);
    int64_t seen = 0;
    for (int64_t part = 0; part < parts(); ++part) {
      const auto [begin, end] = chunk_range(part % chunks_);
      if (part > 0) {
        reducers_[reduction].merge(total, seen, partial(addresses, reduction, part), end - begin, nest_.result_count);
      }
      seen += end - begin;
    }
    if (program_.reductions[reduction].reduction != Reduction::kMoments) return;
    for (float& squares : std::span(total.second, nest_.result_count)) squares /= static_cast<float>(seen);
  }

  LoopNest nest_;
  Tiling tiling_;
  TileProgram program_;
  std::vector<Reducer> reducers_;
  bool parallel_;
  int64_t blocks_;
  int64_t tiles_along_;
  int64_t planes_ = 1;
  int64_t reduced_planes_ = 1;
  int64_t chunks_;
};

}  // namespace

KernelPtr make_fused(const Launch& launch) { return std::make_unique<FusedCpuKernel>(launch); }

}  // namespace traind::cpu
