#include "engine/backends/cpu/tile_program.h"

#include <utility>

#include "engine/tensor/arithmetic.h"

namespace traind::cpu {
namespace {

// What the compiler knows of one register.
struct Register {
  Instruction instruction;
  bool varies = false;  // From tile to tile of a task.
  bool multiply_add = false;
  int uses = 0;
  int last_use = -1;  // Past all instructions if it is stored.
};

std::vector<Register> analyse(const FusedKernel& kernel, const LoopNest& nest, const Tiling& tiling) {
  std::vector<Register> registers;
  for (const Instruction& instruction : kernel.instructions) {
    bool varies = instruction.op == ScalarOp::kIndex && tiling.along().strides[nest.index_operand()] != 0;
    varies |= instruction.op == ScalarOp::kLoad && tiling.along().strides[instruction.input] != 0;
    for (const int argument : instruction.arguments) {
      varies |= registers[argument].varies;
      ++registers[argument].uses;
    }
    registers.push_back({instruction, varies});
  }
  for (const Store& store : kernel.stores) ++registers[store.source].uses;
  return registers;
}

void contract_multiply_adds(std::vector<Register>& registers) {
  for (Register& sum : registers) {
    for (int side = 0; side < 2 && sum.instruction.op == ScalarOp::kAdd && !sum.multiply_add; ++side) {
      std::vector<int>& terms = sum.instruction.arguments;
      Register& product = registers[terms[side]];
      if (product.instruction.op != ScalarOp::kMultiply || product.uses != 1 || !product.varies) continue;
      terms = {product.instruction.arguments[0], product.instruction.arguments[1], terms[1 - side]};
      sum.multiply_add = true;
      product.instruction.arguments.clear();
      product.uses = 0;
    }
  }
}

void find_last_uses(std::vector<Register>& registers, const std::vector<Store>& stores) {
  const int count = static_cast<int>(registers.size());
  for (int index = 0; index < count; ++index) {
    for (const int argument : registers[index].instruction.arguments) registers[argument].last_use = index;
  }
  for (const Store& store : stores) registers[store.source].last_use = count;
}

// The last use of any load from the buffer, which may alias it until then; -1 if there is none.
int last_read_of(BufferId buffer, const Launch& launch, const std::vector<Register>& registers) {
  int last = -1;
  for (const Register& load : registers) {
    if (load.instruction.op == ScalarOp::kLoad && launch.inputs[load.instruction.input].buffer == buffer) {
      last = std::max(last, load.last_use);
    }
  }
  return last;
}

TileStep make_step(int index, const Register& target, const Launch& launch, const LoopNest& nest,
                   const Tiling& tiling) {
  const Instruction& instruction = target.instruction;
  if (instruction.op == ScalarOp::kConstant) {
    return {.kind = TileStep::kFill, .result = index, .constant = static_cast<float>(instruction.constant)};
  }
  if (instruction.op == ScalarOp::kIndex) {
    return {.kind = TileStep::kIndex, .result = index, .operand = nest.index_operand()};
  }
  if (instruction.op == ScalarOp::kLoad) {
    const View& view = launch.inputs[instruction.input];
    // A load that is stored as it is must be copied if another store could overwrite it first.
    const bool at_risk = target.last_use == std::ssize(launch.get<FusedKernel>().instructions) &&
                         std::ranges::count(launch.outputs, view.buffer, &View::buffer) > 0;
    const bool aliases = view.dtype == DType::kF32 && tiling.is_contiguous(instruction.input) && !at_risk;
    return {aliases ? TileStep::kAlias : TileStep::kGather, index, -1, instruction.input, view.dtype};
  }
  const VectorOps ops = vector_ops();
  TileStep step{.kind = TileStep::kMap,
                .result = index,
                .function = target.multiply_add ? ops.multiply_add : ops.map(instruction.op)};
  std::ranges::copy(instruction.arguments, step.arguments.begin());
  return step;
}

}  // namespace

Tiling::Tiling(const LoopNest& nest) : planes(nest.loops) {
  // Takes the innermost loop that matches, or makes one of extent 1.
  const auto take = [&](bool reduced) {
    const auto found = std::ranges::find(planes.rbegin(), planes.rend(), reduced, &Loop::reduced);
    if (found == planes.rend()) return Loop{1, reduced, std::vector<int64_t>(nest.operand_count)};
    Loop loop = std::move(*found);
    planes.erase(std::next(found).base());
    return loop;
  };
  const bool reduces = nest.result_count > 0;
  columns = take(!planes.empty() && planes.back().reduced);
  rows = take(reduces && !columns.reduced);
  runs_down = reduces ? rows.reduced : rows.extent > 1;

  constexpr int64_t kCacheLine = 16;
  tile_columns = std::min(columns.extent, round_up(even_block(columns.extent, kTileSize), kCacheLine));
  tile_rows = std::min(rows.extent, kTileSize / tile_columns);
}

bool Tiling::is_contiguous(int operand) const {
  return (columns.extent == 1 || columns.strides[operand] == 1) &&
         (tile_rows == 1 || rows.strides[operand] == columns.extent);
}

TileProgram::TileProgram(const Launch& launch, const LoopNest& nest, const Tiling& tiling) {
  const auto& kernel = launch.get<FusedKernel>();
  std::vector<Register> registers = analyse(kernel, nest, tiling);
  contract_multiply_adds(registers);
  find_last_uses(registers, kernel.stores);
  for (const Store& store : kernel.stores)
    (store.reduction == Reduction::kNone ? scatters : reductions).push_back(store);

  std::vector<int> slots(registers.size(), -1);  // Of the registers whose slots can be used again.
  std::vector<int> free_slots;
  for (int index = 0; index < std::ssize(registers); ++index) {
    const Register& target = registers[index];
    if (target.uses == 0) continue;
    for (const int argument : target.instruction.arguments) {
      if (registers[argument].last_use == index && slots[argument] >= 0) {
        free_slots.push_back(std::exchange(slots[argument], -1));
      }
    }

    TileStep step = make_step(index, target, launch, nest, tiling);
    const auto direct = std::ranges::find_if(scatters, [&](const Store& store) {
      return store.source == index && tiling.is_contiguous(nest.output_operand(store.output)) &&
             last_read_of(launch.outputs[store.output].buffer, launch, registers) <= index;
    });
    if (step.kind == TileStep::kMap && target.varies && direct != scatters.end()) {
      step.operand = nest.output_operand(direct->output);
      scatters.erase(direct);
    } else if (step.kind != TileStep::kAlias) {
      if (!target.varies || free_slots.empty()) free_slots.push_back(slot_count++);
      step.slot = free_slots.back();
      free_slots.pop_back();
      if (target.varies) slots[index] = step.slot;
    }
    (target.varies ? per_tile : per_task).push_back(step);
  }
}

}  // namespace traind::cpu
