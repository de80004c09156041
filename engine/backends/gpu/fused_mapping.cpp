#include "engine/backends/gpu/fused_mapping.h"

#include <bit>
#include <limits>

#include "engine/backends/gpu/occupancy.h"
#include "engine/tensor/arithmetic.h"

namespace traind::gpu {
namespace {

constexpr int64_t kAccessBytes = 16;
constexpr int64_t kRowsPerThread = 8;  // Enough to pay for what a thread does before and after its loop.

const View& view_of(const Launch& launch, int operand) {
  const auto inputs = std::ssize(launch.inputs);
  return operand < inputs ? launch.inputs[operand] : launch.outputs[operand - inputs];
}

bool needs_64_bit_indices(const LoopNest& nest) {
  for (int operand = 0; operand < nest.operand_count; ++operand) {
    int64_t last = 0;
    for (const Loop& loop : nest.loops) last += (loop.extent - 1) * loop.strides[operand];
    // Indices are unsigned: the upper half is for threads that step past the end.
    if (last > std::numeric_limits<int32_t>::max()) return true;
  }
  return false;
}

// Wide enough for 16-bit operands to move 16 bytes at a time.
int choose_width(const Launch& launch, const LoopNest& nest) {
  if (nest.loops.empty()) return 1;
  const Loop& last = nest.loops.back();
  int width = 4;
  for (int operand = 0; operand < nest.index_operand(); ++operand) {
    if (last.strides[operand] == 1 && size_of(view_of(launch, operand).dtype) < 4) width = 8;
  }
  while (last.extent % width != 0) width /= 2;
  return width;
}

Access choose_access(const Launch& launch, const LoopNest& nest, int operand, int width) {
  const int64_t stride = nest.loops.empty() ? 0 : nest.loops.back().strides[operand];
  if (stride != 1 || operand == nest.index_operand()) return {stride == 0 ? 1 : width, 1, stride};
  const View& view = view_of(launch, operand);
  uint64_t starts = view.layout.offset | width | kAccessBytes / size_of(view.dtype);
  for (size_t loop = 0; loop + 1 < nest.loops.size(); ++loop) starts |= nest.loops[loop].strides[operand];
  const int pack = 1 << std::countr_zero(starts);
  return {width, pack, pack};
}

// Narrow tiles leave fewer parts to merge, and 16 vectors still fill whole cache lines.
int choose_block_columns(int64_t columns) {
  int tile = 16;
  while (tile > 4 && round_up(columns, tile) > columns + columns / 8) tile /= 2;
  return static_cast<int>(std::min<uint64_t>(tile, std::bit_ceil<uint64_t>(columns)));
}

int full_batch(const Launch& launch, const FusedMapping& mapping) {
  constexpr int64_t kBytesInFlight = 64;
  int64_t row_bytes = 0;
  for (int input = 0; input < mapping.nest.input_count; ++input) {
    if (mapping.rows.moves(input)) row_bytes += mapping.accesses[input].count * size_of(launch.inputs[input].dtype);
  }
  return row_bytes == 0 ? 1 : static_cast<int>(std::clamp<int64_t>(kBytesInFlight / row_bytes, 1, 4));
}

// A thread holds a batch of rows as they were loaded and, in fp32, its accumulators and what is the same in all rows.
int64_t reduction_registers(const Launch& launch, const FusedMapping& mapping) {
  int64_t registers = 20;  // For addresses and arithmetic.
  for (int input = 0; input < mapping.nest.input_count; ++input) {
    const int count = mapping.accesses[input].count;
    const int64_t words = ceil_div(count * size_of(launch.inputs[input].dtype), 4);
    registers += mapping.rows.moves(input) ? words * mapping.batch : count;
  }
  for (const Store& store : launch.get<FusedKernel>().stores) {
    if (store.reduction != Reduction::kNone) registers += mapping.width;
    if (store.reduction == Reduction::kMoments) registers += mapping.width;
  }
  return registers;
}

void share_reduction(const Launch& launch, FusedMapping& mapping, const DeviceInfo& device) {
  const int64_t rows = mapping.rows.extent();
  const int64_t columns = mapping.columns.extent();
  const auto useful_rows = static_cast<int>(std::bit_ceil<uint64_t>(std::min<int64_t>(rows, kFusedThreads)));
  if (mapping.kind == FusedMapping::kColumnReduction) {
    mapping.block_columns = choose_block_columns(columns);
    // With few rows, wider tiles keep more threads busy. Each result needs a thread to merge it.
    mapping.block_columns =
        std::clamp(kFusedThreads / useful_rows, mapping.block_columns, kFusedThreads / mapping.width);
    mapping.block_rows = kFusedThreads / mapping.block_columns;
  } else {
    mapping.block_rows = rows > device.lanes * kRowsPerThread ? kFusedThreads : std::min(useful_rows, device.lanes);
    mapping.block_columns = kFusedThreads / mapping.block_rows;
  }
  mapping.resident_blocks = resident_blocks(kFusedThreads, reduction_registers(launch, mapping));
  const int64_t to_fill = device.multiprocessors * mapping.resident_blocks / ceil_div(columns, mapping.block_columns);
  mapping.parts = std::max<int64_t>(std::min(rows / (mapping.block_rows * kRowsPerThread), to_fill), 1);
  mapping.row_step = mapping.parts * mapping.block_rows;
}

void share_elementwise(FusedMapping& mapping, const DeviceInfo& device) {
  constexpr int64_t kBlocksPerMultiprocessor = 4;
  const int64_t rows = mapping.rows.extent();
  const int64_t to_fill = device.multiprocessors * kBlocksPerMultiprocessor * kFusedThreads;
  mapping.row_step = ceil_div(rows, std::clamp<int64_t>(rows * mapping.columns.extent() / to_fill, 1, kRowsPerThread));
}

}  // namespace

int64_t Axis::extent() const {
  int64_t product = 1;
  for (const Loop& loop : loops) product *= loop.extent;
  return product;
}

bool Axis::moves(int operand) const {
  return std::ranges::any_of(loops, [&](const Loop& loop) { return loop.strides[operand] != 0; });
}

FusedMapping::FusedMapping(const Launch& launch, const DeviceInfo& device)
    : nest(launch), needs_64_bits(needs_64_bit_indices(nest)), width(choose_width(launch, nest)) {
  for (int operand = 0; operand < nest.operand_count; ++operand) {
    accesses.push_back(choose_access(launch, nest, operand, width));
  }
  if (nest.result_count > 0) kind = nest.loops.empty() || nest.loops.back().reduced ? kRowReduction : kColumnReduction;

  for (size_t i = 0; i < nest.loops.size(); ++i) {
    Loop loop = nest.loops[i];
    const bool is_last = i + 1 == nest.loops.size();
    if (is_last) {
      loop.extent /= width;
      for (int64_t& stride : loop.strides) stride *= width;
    }
    const bool is_row = kind == kElementwise ? !is_last || i == 0 : loop.reduced;
    if (loop.extent > 1) (is_row ? rows : columns).loops.push_back(std::move(loop));
  }

  batch = full_batch(launch, *this);
  if (kind == kElementwise) {
    share_elementwise(*this, device);
  } else {
    share_reduction(launch, *this, device);
  }
  if (rows.extent() <= row_step) batch = 1;
}

int64_t FusedMapping::blocks() const {
  if (kind == kElementwise) return ceil_div(columns.extent() * row_step, kFusedThreads);
  return ceil_div(columns.extent(), block_columns) * parts;
}

}  // namespace traind::gpu
