#include "engine/backends/cpu/fused/tile_program.h"

#include <utility>

#include "engine/backends/cpu/fused/terms.h"
#include "engine/backends/cpu/lookahead.h"
#include "engine/tensor/arithmetic.h"

namespace traind::cpu {
namespace {

// An output of this many floats would be out of the caches before it is read, so fetching its old contents is waste.
constexpr int64_t kBypassFloats = 2 << 20;

// The operation that gives the same result with the second argument in the accumulator, if there is one.
std::optional<Code> swapped(Code code) {
  switch (code) {
    using enum Code;
    case kAdd:
    case kMultiply:
    case kEqual:
    case kMultiplyAdd: return code;
    case kSubtract: return kSubtractFrom;
    case kGate: return kGatedBy;
    default: return std::nullopt;
  }
}

// Walks the terms depth first, and saves the accumulator only when it is about to lose a value that is still needed.
class Compiler {
 public:
  Compiler(const Launch& launch, const LoopNest& nest, const Tiling& tiling, int64_t strip_size)
      : launch_(launch),
        nest_(nest),
        tiling_(tiling),
        strip_size_(std::min(strip_size, slot_size(tiling))),
        kernel_(launch.get<FusedKernel>()),
        states_(kernel_.terms.size()) {}

  TileProgram run() && {
    analyse();
    contract_multiply_adds();
    for (int term = 0; term < std::ssize(states_); ++term) {
      if (states_[term].uses > 0 && kernel_.terms[term].arguments.empty()) place_leaf(term);
    }

    stage_ = &program_.per_task;
    for (int term = 0; term < std::ssize(states_); ++term) {
      if (states_[term].uses > 0 && !states_[term].varies) compute(term);
    }
    finish_stage();

    stage_ = &program_.per_tile;
    std::ranges::stable_sort(kernel_.stores, {}, &Store::source);
    for (const Store& store : kernel_.stores) write(store);
    for (const auto& [from, store] : late_stores_) {
      emit({Code::kLoad, from});
      store_in_place(store);
    }
    finish_stage();
    return std::move(program_);
  }

 private:
  static constexpr int kNothing = -1;

  struct State {
    int uses = 0;         // Those still to come.
    bool varies = false;  // From tile to tile of a task.
    std::optional<Place> home;
  };

  int operand_of(const Term& leaf) const { return leaf.leaf == ScalarOp::kIndex ? nest_.index_operand() : leaf.input; }

  void analyse() {
    for (size_t index = 0; index < states_.size(); ++index) {
      const Term& term = kernel_.terms[index];
      states_[index].varies =
          term.arguments.empty()
              ? term.leaf != ScalarOp::kConstant && tiling_.varies(operand_of(term))
              : std::ranges::any_of(term.arguments, [&](int argument) { return states_[argument].varies; });
    }
    for (const Store& store : kernel_.stores) ++states_[store.source].uses;
    for (size_t index = states_.size(); index-- > 0;) {
      for (const int argument : kernel_.terms[index].arguments) states_[argument].uses += states_[index].uses > 0;
    }
  }

  void contract_multiply_adds() {
    for (size_t index = 0; index < states_.size(); ++index) {
      Term& sum = kernel_.terms[index];
      for (int side = 0; side < 2 && sum.code == Code::kAdd && states_[index].uses > 0; ++side) {
        const Term& product = kernel_.terms[sum.arguments[side]];
        State& state = states_[sum.arguments[side]];
        if (product.code != Code::kMultiply || state.uses != 1 || !state.varies) continue;
        sum = {Code::kMultiplyAdd, {product.arguments[0], product.arguments[1], sum.arguments[1 - side]}};
        state.uses = 0;
      }
    }
  }

  Place new_strip() { return {Place::kStrip, std::exchange(scratch_used_, scratch_used_ + strip_size_)}; }
  Place new_tile() { return {Place::kTile, std::exchange(scratch_used_, scratch_used_ + slot_size(tiling_))}; }

  Place new_stream(int operand, bool prefetch) {
    program_.streams.push_back({operand, prefetch});
    return {Place::kFirstStream + static_cast<int32_t>(program_.streams.size()) - 1};
  }

  void place_leaf(int index) {
    const Term& term = kernel_.terms[index];
    State& state = states_[index];
    const int operand = operand_of(term);
    const DType dtype = term.leaf == ScalarOp::kLoad ? launch_.inputs[term.input].dtype : DType::kF32;
    if (term.leaf == ScalarOp::kLoad && dtype == DType::kF32 && state.varies && tiling_.is_contiguous(operand)) {
      state.home = new_stream(operand, true);
      return;
    }
    state.home = term.leaf == ScalarOp::kConstant || tiling_.is_uniform(operand) ? new_strip() : new_tile();
    Stage& stage = state.varies ? program_.per_tile : program_.per_task;
    stage.gathers.push_back({term.leaf, operand, dtype, term.constant, *state.home});
  }

  void emit(const Operation& operation) { stage_->operations.push_back(operation); }

  void finish_stage() {
    release();
    if (!stage_->operations.empty()) emit({Code::kEnd});
  }

  void save() {
    if (held_ == kNothing || states_[held_].home) return;
    states_[held_].home = states_[held_].varies ? new_strip() : new_tile();
    emit({Code::kStore, *states_[held_].home});
  }

  void release() {
    if (held_ != kNothing && states_[held_].uses > 0) save();
    held_ = kNothing;
  }

  // Spends one use of a term that has been computed, and brings it into the accumulator.
  void take(int term) {
    if (held_ != term) {
      release();
      emit({Code::kLoad, *states_[term].home});
      held_ = term;
    }
    --states_[term].uses;
  }

  void compute(int index) {
    if (index == held_ || states_[index].home) return;
    const Term& term = kernel_.terms[index];
    std::vector<int> arguments = term.arguments;
    // The first argument comes last, so that it is the one in the accumulator.
    for (auto argument = arguments.rbegin(); argument != arguments.rend(); ++argument) compute(*argument);

    Operation operation{.code = term.code, .function = term.function};
    if (arguments[0] != held_ && swapped(term.code) && arguments[1] == held_) {
      std::swap(arguments[0], arguments[1]);
      operation.code = *swapped(term.code);
    } else if (arguments[0] != held_ && term.code == Code::kMultiplyAdd && arguments[2] == held_) {
      std::swap(arguments[0], arguments[2]);
      operation.code = Code::kAddProduct;
    }
    take(arguments[0]);
    release();
    if (arguments.size() > 1) operation.a = *states_[arguments[1]].home;
    if (arguments.size() > 2) operation.b = *states_[arguments[2]].home;
    for (const int argument : std::span(arguments).subspan(1)) --states_[argument].uses;
    emit(operation);
    held_ = index;
  }

  void write(const Store& store) {
    compute(store.source);
    take(store.source);
    if (store.reduction != Reduction::kNone) return reduce(store);
    const bool is_contiguous = tiling_.is_contiguous(nest_.output_operand(store.output));
    if (is_contiguous && !is_still_read(launch_.outputs[store.output].buffer)) return store_in_place(store);
    const Place waiting = is_contiguous ? new_strip() : new_tile();
    emit({Code::kStore, waiting});
    if (is_contiguous) {
      late_stores_.emplace_back(waiting, store);
    } else {
      program_.scatters.push_back({store, waiting.offset});
    }
  }

  void reduce(const Store& store) {
    const Place first = new_tile();
    program_.reductions.push_back({store, first.offset});
    if (!tiling_.accumulates()) return emit({Code::kStore, first});
    if (store.reduction == Reduction::kMoments) return emit({Code::kMomentsInto, first, new_tile()});
    emit({store.reduction == Reduction::kSum ? Code::kSumInto : Code::kMaxInto, first});
  }

  bool is_still_read(BufferId buffer) const {
    return std::ranges::any_of(states_, [&](const State& state) {
      if (state.uses == 0 || !state.home || state.home->base < Place::kFirstStream) return false;
      return launch_.inputs[program_.streams[state.home->base - Place::kFirstStream].operand].buffer == buffer;
    });
  }

  void store_in_place(const Store& store) {
    const View& view = launch_.outputs[store.output];
    const int operand = nest_.output_operand(store.output);
    const bool is_read = std::ranges::count(launch_.inputs, view.buffer, &View::buffer) > 0;
    const bool bypasses = !is_read && view.layout.shape.count() >= kBypassFloats && starts_lines(view, operand);
    program_.bypasses_caches |= bypasses;
    emit({bypasses ? Code::kStream : Code::kStore, new_stream(operand, !is_read && !bypasses)});
  }

  // Whether each tile of the operand starts a cache line.
  bool starts_lines(const View& view, int operand) const {
    const auto keeps_lines = [&](const Loop& loop, int64_t steps = 1) {
      return loop.strides[operand] * steps % kLineFloats == 0;
    };
    return view.layout.offset % kLineFloats == 0 && std::ranges::all_of(tiling_.planes, keeps_lines) &&
           keeps_lines(tiling_.rows, tiling_.tile_rows) &&
           (tiling_.tile_columns == tiling_.columns.extent || keeps_lines(tiling_.columns, tiling_.tile_columns));
  }

  const Launch& launch_;
  const LoopNest& nest_;
  const Tiling& tiling_;
  int64_t strip_size_;
  Terms kernel_;
  std::vector<State> states_;  // By term.
  TileProgram program_;
  Stage* stage_ = nullptr;
  int held_ = kNothing;  // The term in the accumulator.
  int32_t scratch_used_ = 0;
  std::vector<std::pair<Place, Store>> late_stores_;  // They would have overwritten an input that was still needed.
};

}  // namespace

int64_t slot_size(const Tiling& tiling) { return round_up(tiling.tile_size(), kLineFloats); }

int64_t most_slots(const Launch& launch) {
  return Terms::most_for(launch.get<FusedKernel>()) + std::ssize(launch.outputs);
}

TileProgram compile_tiles(const Launch& launch, const LoopNest& nest, const Tiling& tiling, int64_t strip_size) {
  return Compiler(launch, nest, tiling, strip_size).run();
}

}  // namespace traind::cpu
