#include "engine/backends/cpu/fused/tile_program.h"

#include <ranges>
#include <utility>

#include "engine/backends/cpu/fused/terms.h"
#include "engine/backends/cpu/lookahead.h"
#include "engine/tensor/arithmetic.h"

namespace traind::cpu {
namespace {

// The operation that gives the same result with the second argument in the accumulator, if there is one.
std::optional<Code> swapped(Code code) {
  switch (code) {
    using enum Code;
    case kAdd:
    case kMultiply:
    case kEqual:
    case kMultiplyAdd: return code;
    case kSubtract: return kSubtractFrom;
    case kDivide: return kDivideInto;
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
        kernel_(launch.get<FusedKernel>(), nest, tiling),
        terms_(kernel_.terms),
        homes_(terms_.size()) {}

  TileProgram run() && {
    for (int term = 0; term < std::ssize(terms_); ++term) {
      if (terms_[term].uses > 0 && terms_[term].code == Code::kLoad) place_leaf(term);
    }

    stage_ = &program_.per_task;
    for (int term = 0; term < std::ssize(terms_); ++term) {
      if (terms_[term].uses > 0 && !terms_[term].varies) compute(term);
    }
    finish_stage();

    stage_ = &program_.per_tile;
    std::ranges::stable_sort(kernel_.stores, {}, &Store::source);
    for (const Store& store : kernel_.stores) store.reduction == Reduction::kNone ? write(store) : reduce(store);
    for (const auto& [from, store] : late_stores_) {
      emit({Code::kLoad, {from}});
      store_in_place(store);
    }
    finish_stage();
    return std::move(program_);
  }

 private:
  static constexpr int kNothing = -1;

  Place new_strip() { return {Place::kStrip, std::exchange(scratch_used_, scratch_used_ + strip_size_)}; }
  Place new_tile() { return {Place::kTile, std::exchange(scratch_used_, scratch_used_ + slot_size(tiling_))}; }

  Place new_stream(int operand, bool prefetch) {
    program_.streams.push_back({operand, prefetch});
    return {Place::kFirstStream + static_cast<int32_t>(program_.streams.size()) - 1};
  }

  void place_leaf(int index) {
    const Term& term = terms_[index];
    const DType dtype = term.leaf == ScalarOp::kLoad ? launch_.inputs[term.operand].dtype : DType::kF32;
    if (term.leaf == ScalarOp::kLoad && dtype != DType::kU8 && term.varies && tiling_.is_contiguous(term.operand)) {
      homes_[index] = new_stream(term.operand, true);
      return;
    }
    homes_[index] = term.leaf == ScalarOp::kConstant || tiling_.is_uniform(term.operand) ? new_strip() : new_tile();
    Stage& stage = term.varies ? program_.per_tile : program_.per_task;
    stage.gathers.push_back({term.leaf, term.operand, dtype, term.constant, *homes_[index]});
  }

  void emit(const Operation& operation) { stage_->operations.push_back(operation); }

  void finish_stage() {
    release();
    if (!stage_->operations.empty()) emit({Code::kEnd});
  }

  void save_held() {
    if (held_ == kNothing || terms_[held_].uses == 0 || homes_[held_]) return;
    homes_[held_] = terms_[held_].varies ? new_strip() : new_tile();
    emit({Code::kStore, {*homes_[held_]}});
  }

  void release() {
    save_held();
    held_ = kNothing;
  }

  // take() and in_memory() each consume one use of a term that has been computed.
  void take(int term) {
    if (held_ != term) {
      release();
      emit({Code::kLoad, {*homes_[term]}});
      held_ = term;
    }
    --terms_[term].uses;
  }

  Place in_memory(int term) {
    if (term == held_) save_held();
    --terms_[term].uses;
    return *homes_[term];
  }

  // Whether the term depends on the accumulator's value within `steps` steps.
  bool needs_held(int index, int steps = 3) const {
    if (steps == 0 || index == held_ || homes_[index]) return false;
    const std::vector<int>& arguments = terms_[index].arguments;
    return std::ranges::any_of(arguments,
                               [&](int argument) { return argument == held_ || needs_held(argument, steps - 1); });
  }

  void compute(int index) {
    if (index == held_ || homes_[index]) return;
    const Term& term = terms_[index];
    std::vector<int> arguments = term.arguments;
    // An argument that depends on the accumulator is computed first, while that value is there. Otherwise the first
    // argument is computed last, so that it stays in the accumulator.
    const auto next = std::ranges::find_if(arguments, [&](int argument) { return needs_held(argument); });
    if (next != arguments.end()) compute(*next);
    for (const int argument : arguments | std::views::reverse) compute(argument);

    Operation operation{.code = term.code, .function = term.function};
    if (arguments[0] != held_ && swapped(term.code) && arguments[1] == held_) {
      std::swap(arguments[0], arguments[1]);
      operation.code = *swapped(term.code);
    } else if (arguments[0] != held_ && term.code == Code::kMultiplyAdd && arguments[2] == held_) {
      std::swap(arguments[0], arguments[2]);
      operation.code = Code::kAddProduct;
    }
    if (reads_accumulator(term.code)) {
      take(arguments[0]);
      arguments.erase(arguments.begin());
    }
    release();
    for (size_t i = 0; i < arguments.size(); ++i) operation.operands[i] = in_memory(arguments[i]);
    emit(operation);
    held_ = index;
  }

  void write(const Store& store) {
    compute(store.source);
    take(store.source);
    const DType dtype = launch_.outputs[store.output].dtype;
    const bool is_contiguous = dtype != DType::kU8 && tiling_.is_contiguous(nest_.output_operand(store.output));
    if (is_contiguous && !is_still_read(launch_.outputs[store.output].buffer)) return store_in_place(store);
    const Place waiting = is_contiguous ? new_strip() : new_tile();
    emit({Code::kStore, {waiting}});
    if (is_contiguous) {
      late_stores_.emplace_back(waiting, store);
    } else {
      program_.scatters.push_back({store, waiting.offset, dtype});
    }
  }

  void reduce(const Store& store) {
    const Place first = new_tile();
    const Place second = store.reduction == Reduction::kMoments ? new_tile() : first;
    program_.reductions.push_back({store, first.offset});
    const Term& term = terms_[store.source];
    if (tiling_.accumulates() && store.reduction == Reduction::kSum && term.code == Code::kMultiply && term.uses == 1 &&
        term.varies && store.source != held_ && !homes_[store.source]) {
      return sum_product(first, term.arguments[0], term.arguments[1]);
    }
    compute(store.source);
    take(store.source);
    if (!tiling_.accumulates()) return emit({Code::kStore, {first}});
    if (store.reduction == Reduction::kMoments) return emit({Code::kMomentsInto, {first, second}});
    emit({store.reduction == Reduction::kSum ? Code::kSumInto : Code::kMaxInto, {first}});
  }

  void sum_product(Place total, int a, int b) {
    const Term& factor = terms_[b];
    if (a != b && factor.uses == 1 && b != held_ && !homes_[b] && is_difference_of_leaves(factor, terms_)) {
      compute(a);
      take(a);
      return emit({Code::kSumCentredInto, {total, in_memory(factor.arguments[0]), in_memory(factor.arguments[1])}});
    }
    compute(b);
    compute(a);
    if (b == held_) std::swap(a, b);
    take(a);
    emit({Code::kSumProductInto, {total, in_memory(b)}});
  }

  bool is_still_read(BufferId buffer) const {
    return std::ranges::any_of(terms_, [&](const Term& term) {
      return term.code == Code::kLoad && term.leaf == ScalarOp::kLoad && term.uses > 0 &&
             launch_.inputs[term.operand].buffer == buffer;
    });
  }

  void store_in_place(const Store& store) {
    const View& view = launch_.outputs[store.output];
    const int operand = nest_.output_operand(store.output);
    const bool is_read = std::ranges::count(launch_.inputs, view.buffer, &View::buffer) > 0;
    const bool bypasses = !is_read && view.layout.shape.count() >= kBypassFloats && starts_lines(view, operand);
    program_.bypasses_caches |= bypasses;
    const auto same_view = std::ranges::find_if(program_.streams, [&](const StreamedOperand& stream) {
      return stream.operand < nest_.input_count && launch_.inputs[stream.operand] == view;
    });
    const Place place = same_view == program_.streams.end()
                            ? new_stream(operand, !is_read && !bypasses)
                            : Place{Place::kFirstStream + static_cast<int32_t>(same_view - program_.streams.begin())};
    emit({bypasses ? Code::kStream : Code::kStore, {place}});
    if (!bypasses && !homes_[store.source]) homes_[store.source] = place;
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
  std::vector<Term>& terms_;                 // Each term's `uses` counts down as code is emitted.
  std::vector<std::optional<Place>> homes_;  // By term: where it is in memory.
  TileProgram program_;
  Stage* stage_ = nullptr;
  int held_ = kNothing;  // The term in the accumulator.
  int32_t scratch_used_ = 0;
  // Stores that are deferred, as they would overwrite an input that is still needed.
  std::vector<std::pair<Place, Store>> late_stores_;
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
