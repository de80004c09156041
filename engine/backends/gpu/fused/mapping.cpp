#include "engine/backends/gpu/fused/mapping.h"

#include <bit>
#include <limits>
#include <utility>

#include "engine/backends/gpu/occupancy.h"
#include "engine/tensor/arithmetic.h"

namespace traind::gpu {
namespace {

constexpr int64_t kAccessBytes = 16;
constexpr int64_t kRowsPerThread = 8;  // Enough to pay for what a thread does before and after its loop.
constexpr int64_t kLeastSampleRows = 32;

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

int full_batch(const Launch& launch, const PassShape& mapping) {
  constexpr int64_t kBytesInFlight = 64;
  int64_t row_bytes = 0;
  for (int input = 0; input < mapping.nest.input_count; ++input) {
    if (mapping.rows.moves(input)) row_bytes += mapping.accesses[input].count * size_of(launch.inputs[input].dtype);
  }
  return row_bytes == 0 ? 1 : static_cast<int>(std::clamp<int64_t>(kBytesInFlight / row_bytes, 1, 4));
}

// Whether an input has a value for each sample and channel, as in an instance norm, which is then worth hoisting.
bool has_values_by_sample(const LoopNest& nest) {
  if (nest.loops.size() != 3 || nest.loops[1].extent < kLeastSampleRows) return false;
  for (int input = 0; input < nest.input_count; ++input) {
    if (nest.loops[0].strides[input] != 0 && nest.loops[1].strides[input] == 0) return true;
  }
  return false;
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
  mapping.resident_blocks = resident_blocks(kFusedThreads, mapping.registers(launch));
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

PassShape::PassShape(const Launch& pass) : nest(pass) {
  if (nest.result_count > 0) kind = nest.loops.empty() || nest.loops.back().reduced ? kRowReduction : kColumnReduction;
  std::vector<bool> is_row;
  is_row.reserve(nest.loops.size());
  for (const Loop& loop : nest.loops) is_row.push_back(kind == kElementwise || loop.reduced);
  if (kind == kElementwise && nest.loops.size() > 1) is_row.back() = false;
  if (kind == kElementwise && has_values_by_sample(nest)) {
    is_row.front() = false;
    samples = nest.loops.front().extent;
  }
  arrange(pass, is_row);
}

std::optional<PassShape> PassShape::over_channels(const Launch& pass) {
  const Shape& domain = pass.get<FusedKernel>().domain;
  if (domain.rank() == 0 || domain.back() == 1) return std::nullopt;
  PassShape shape{LoopNest(pass)};
  std::vector<Loop>& loops = shape.nest.loops;
  const int64_t channels = domain.back();
  const bool reduces = shape.nest.result_count > 0;
  if (loops.back().reduced || (reduces && loops.back().extent != channels)) return std::nullopt;
  if (Loop outer = loops.back(); outer.extent > channels) {
    loops.back().extent = channels;
    outer.extent /= channels;
    for (int64_t& stride : outer.strides) stride *= channels;
    loops.insert(loops.end() - 1, std::move(outer));
  }

  std::vector<bool> is_row(loops.size(), true);
  is_row.back() = false;
  if (reduces && shape.nest.result_count > channels) {
    const Loop& first = loops.front();
    const bool is_outermost = first.extent * first.strides[shape.nest.index_operand()] == domain.count();
    if (!is_outermost || first.extent * channels != shape.nest.result_count) return std::nullopt;
    is_row.front() = false;
    shape.samples = first.extent;
  }
  if (reduces) shape.kind = kColumnReduction;
  shape.arrange(pass, is_row);
  return shape;
}

void PassShape::arrange(const Launch& pass, const std::vector<bool>& is_row) {
  needs_64_bits = needs_64_bit_indices(nest);
  width = choose_width(pass, nest);
  for (int operand = 0; operand < nest.operand_count; ++operand) {
    accesses.push_back(choose_access(pass, nest, operand, width));
  }
  for (size_t i = 0; i < nest.loops.size(); ++i) {
    Loop loop = nest.loops[i];
    if (i + 1 == nest.loops.size()) {
      loop.extent /= width;
      for (int64_t& stride : loop.strides) stride *= width;
    }
    if (loop.extent > 1) (is_row[i] ? rows : columns).loops.push_back(std::move(loop));
  }
  for (const auto& [op, arguments, input, constant] : pass.get<FusedKernel>().instructions) {
    bool moves = std::ranges::any_of(arguments, [&](int argument) { return varies[argument]; });
    if (op == ScalarOp::kLoad) moves = rows.moves(input);
    if (op == ScalarOp::kIndex) moves = rows.moves(nest.index_operand());
    varies.push_back(moves);
  }
  batch = full_batch(pass, *this);
}

int64_t PassShape::registers(const Launch& pass) const {
  const auto& kernel = pass.get<FusedKernel>();
  int64_t total = kPassRegisters;
  for (int input = 0; input < nest.input_count; ++input) {
    if (rows.moves(input)) total += ceil_div(accesses[input].count * size_of(pass.inputs[input].dtype), 4) * batch;
  }
  std::vector<int> counts;  // By register: its distinct values in a vector, until it has been counted.
  for (size_t i = 0; const auto& [op, arguments, input, constant] : kernel.instructions) {
    int count = op == ScalarOp::kLoad ? accesses[input].count : op == ScalarOp::kIndex ? width : 0;
    for (const int argument : arguments) {
      if (varies[i] && !varies[argument]) total += std::exchange(counts[argument], 0);
      count = std::max(count, counts[argument]);
    }
    counts.push_back(count);
    ++i;
  }
  for (const Store& store : kernel.stores) {
    if (store.reduction != Reduction::kNone) total += width;
    if (store.reduction == Reduction::kMoments) total += width;
  }
  return total;
}

FusedMapping::FusedMapping(const Launch& pass, const DeviceInfo& device) : PassShape(pass) {
  if (kind == kElementwise) {
    share_elementwise(*this, device);
  } else {
    share_reduction(pass, *this, device);
  }
  if (rows.extent() <= row_step) batch = 1;
}

int64_t FusedMapping::blocks() const {
  if (kind == kElementwise) return ceil_div(columns.extent() * row_step, kFusedThreads);
  return ceil_div(columns.extent(), block_columns) * parts;
}

}  // namespace traind::gpu
