#include "engine/backends/gpu/combine/pass_builder.h"

#include <bit>

namespace traind::gpu {
namespace {

std::span<const View> outputs_of(const Launch& pass, const Store& store) {
  return std::span(pass.outputs).subspan(store.output, store.reduction == Reduction::kMoments ? 2 : 1);
}

}  // namespace

std::vector<int> PassBuilder::add_instructions(const Launch& pass, const Supply& supply) {
  std::vector<int> registers;
  for (Instruction instruction : pass.get<FusedKernel>().instructions) {
    for (int& argument : instruction.arguments) argument = registers[argument];
    if (instruction.op == ScalarOp::kLoad) {
      const View& view = pass.inputs[instruction.input];
      if (const std::optional<int> supplied = supply ? supply(view) : std::nullopt) {
        registers.push_back(*supplied);
        continue;
      }
      instruction.input = static_cast<int>(std::ranges::find(inputs_, view) - inputs_.begin());
      if (instruction.input == std::ssize(inputs_)) inputs_.push_back(view);
    }
    registers.push_back(emit(std::move(instruction)));
  }
  return registers;
}

void PassBuilder::add_store(const Launch& pass, const Store& store, const std::vector<int>& registers) {
  stores_.push_back({registers[store.source], static_cast<int>(outputs_.size()), store.reduction});
  std::ranges::copy(outputs_of(pass, store), std::back_inserter(outputs_));
}

std::vector<int> PassBuilder::add_whole(const Launch& pass, const Supply& supply) {
  std::vector<int> registers = add_instructions(pass, supply);
  for (const Store& store : pass.get<FusedKernel>().stores) add_store(pass, store, registers);
  return registers;
}

int PassBuilder::emit(Instruction instruction) {
  const auto [entry, is_new] = registers_.try_emplace(
      {instruction.op, instruction.arguments, instruction.input, std::bit_cast<uint64_t>(instruction.constant)},
      static_cast<int>(instructions_.size()));
  if (is_new) instructions_.push_back(std::move(instruction));
  return entry->second;
}

Launch PassBuilder::finish(std::string label) const {
  std::vector<bool> is_needed(instructions_.size());
  for (const Store& store : stores_) is_needed[store.source] = true;
  for (size_t i = instructions_.size(); i-- > 0;) {
    if (!is_needed[i]) continue;
    for (const int argument : instructions_[i].arguments) is_needed[argument] = true;
  }

  FusedKernel kernel{.domain = domain_, .stores = stores_};
  std::vector<View> inputs;
  std::vector<int> renumbered(instructions_.size());
  for (size_t i = 0; i < instructions_.size(); ++i) {
    if (!is_needed[i]) continue;
    renumbered[i] = static_cast<int>(kernel.instructions.size());
    Instruction& instruction = kernel.instructions.emplace_back(instructions_[i]);
    for (int& argument : instruction.arguments) argument = renumbered[argument];
    if (instruction.op != ScalarOp::kLoad) continue;
    inputs.push_back(inputs_[instruction.input]);
    instruction.input = static_cast<int>(inputs.size()) - 1;
  }
  for (Store& store : kernel.stores) store.source = renumbered[store.source];
  return {&kFused, std::move(kernel), std::move(inputs), outputs_, std::move(label)};
}

const Store* find_plain_store(const Launch& pass, const View& view) {
  for (const Store& store : pass.get<FusedKernel>().stores) {
    if (store.reduction == Reduction::kNone && pass.outputs[store.output] == view) return &store;
  }
  return nullptr;
}

std::optional<Shape> reduced_shape(const Launch& pass) {
  for (const Store& store : pass.get<FusedKernel>().stores) {
    if (store.reduction != Reduction::kNone) return pass.outputs[store.output].layout.shape;
  }
  return std::nullopt;
}

Launch without_stores(const Launch& pass, const std::function<bool(const View&)>& unwanted) {
  const auto& kernel = pass.get<FusedKernel>();
  PassBuilder builder(kernel.domain);
  const std::vector<int> registers = builder.add_instructions(pass);
  for (const Store& store : kernel.stores) {
    if (!std::ranges::all_of(outputs_of(pass, store), unwanted)) builder.add_store(pass, store, registers);
  }
  return builder.finish(pass.label);
}

bool is_of_bounded_size(const Launch& pass) {
  constexpr size_t kMostInstructions = 96;
  constexpr size_t kMostOperands = 24;
  return pass.get<FusedKernel>().instructions.size() <= kMostInstructions &&
         pass.inputs.size() + pass.outputs.size() <= kMostOperands;
}

}  // namespace traind::gpu
