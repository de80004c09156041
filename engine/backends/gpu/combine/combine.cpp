// Forms the compound launches that have a product or rows in common.

#include "engine/backends/gpu/combine/combine.h"

#include "engine/backends/gpu/combine/dependencies.h"
#include "engine/backends/gpu/combine/pass_builder.h"
#include "engine/backends/gpu/fused/kernels.h"
#include "engine/backends/gpu/fused/mapping.h"
#include "engine/backends/gpu/layers/mma.h"
#include "engine/memory/lifetimes.h"
#include "engine/memory/placement.h"
#include "engine/ops/convolution.h"

namespace traind::gpu {
namespace {

// A compound holds the tensors of all its steps at once, which must not raise the least memory that a job needs. That
// is set by the largest launch, or else is about this share of the peak, and recomputing more then makes the room.
constexpr int64_t kSmallestShare = 8;

bool is_whole_of(const View& view, const Shape& domain) {
  return view.layout.strides_over(domain) == Layout::dense(domain).strides_over(domain);
}

bool is_costly(const Instruction& instruction) {
  using enum ScalarOp;
  constexpr std::array kCheap{kLoad, kConstant, kCopy, kAdd, kSubtract, kMultiply, kMaximum, kGreater, kEqual, kSelect};
  return std::ranges::count(kCheap, instruction.op) == 0;
}

// A product loads its input once for each tile of the other operand, so a prologue's arithmetic is repeated that often.
// Windows would repeat it more, and need padding that it must not touch.
bool suits_a_prologue(const Launch& pass, const Launch& product) {
  constexpr int64_t kMostOutputsIfCostly = 256;
  constexpr size_t kMostInstructions = 16;
  if (product.op != &kConv && product.op != &kConvWeightGradient) return false;
  const auto& conv = product.get<Convolution>();
  const auto& [domain, instructions, stores] = pass.get<FusedKernel>();
  if (!conv.window.is_pointwise() || instructions.size() > kMostInstructions ||
      (conv.out_channels > kMostOutputsIfCostly && std::ranges::any_of(instructions, is_costly))) {
    return false;
  }
  const std::optional<PassShape> shape = PassShape::over_channels(pass);
  if (!shape || shape->kind != PassShape::kElementwise || domain.back() != conv.in_channels) return false;
  std::vector<DType> streamed;
  for (int input = 0; input < std::ssize(pass.inputs); ++input) {
    if (shape->rows.moves(input)) streamed.push_back(pass.inputs[input].dtype);
  }
  return streamed == std::vector{pass.outputs[0].dtype};
}

class Combiner {
 public:
  Combiner(Program& program, const DeviceInfo& device, const Target& target)
      : program_(program), launches_(program.launches), device_(device), target_(target) {}

  void run() {
    if (launches_.empty()) return;
    users_ = find_users(program_);
    most_bytes_ = std::ranges::max(live_bytes_over_time(requests_of(program_))) / kSmallestShare;
    for (const Launch& launch : launches_) most_bytes_ = std::max(most_bytes_, bytes_while(launch));
    std::set<BufferId> on_load;
    for (int index = 0; index < std::ssize(launches_); ++index) {
      if (const Launch* const pass = find_prologue(index)) on_load.insert(pass->outputs[0].buffer);
    }
    keep_rederived(program_, on_load);
    merge_passes(program_, on_load);
    inline_small_passes(program_, on_load);

    users_ = find_users(program_);
    for (int index = 0; index < std::ssize(launches_); ++index) {
      if (is_pass(launches_[index])) {
        share_rows(index);
      } else if (fused_product_op(*launches_[index].op) != nullptr) {
        carry_passes(index, on_load);
      }
    }
    sweep(program_);
  }

 private:
  // The pass that makes the product's first input for it alone, if the product can do that as it loads.
  Launch* find_prologue(int index) const {
    const Launch& product = launches_[index];
    if (fused_product_op(*product.op) == nullptr) return nullptr;
    const View& operand = product.inputs[0];
    const auto& [readers, writers] = users_[operand.buffer];
    if (readers.size() != 1 || writers.size() != 1 || !is_whole_temporary(program_, operand) ||
        product.inputs[1].buffer == operand.buffer) {
      return nullptr;
    }
    Launch& pass = launches_[writers[0]];
    const bool fits = is_pass(pass) && pass.outputs.size() == 1 && is_whole_temporary(program_, pass.outputs[0]) &&
                      suits_a_prologue(pass, product) && layers_between(program_, writers[0], index, 1) == 0 &&
                      can_move(program_, writers[0], index) && carrying(product, &pass, nullptr);
    return fits ? &pass : nullptr;
  }

  // The first reader of the product's result, if it is a pass over just that, with no other layer before it.
  std::optional<int> find_epilogue(int index, const std::set<BufferId>& on_load) const {
    const View& result = launches_[index].outputs[0];
    const auto& [readers, writers] = users_[result.buffer];
    if (readers.empty() || writers.size() != 1 || !is_whole_temporary(program_, result)) return std::nullopt;
    const Launch& pass = launches_[readers[0]];
    if (!is_pass(pass) || std::ranges::count(pass.inputs, result.buffer, &View::buffer) != 1) return std::nullopt;
    const Shape& domain = pass.get<FusedKernel>().domain;
    const View& read = *std::ranges::find(pass.inputs, result.buffer, &View::buffer);
    const bool fits = is_whole_temporary(program_, read) && is_whole_of(read, domain) && domain.rank() > 0 &&
                      domain.back() == result.layout.shape.back() && writes_only_temporaries(program_, pass) &&
                      !on_load.contains(pass.outputs[0].buffer) && layers_between(program_, index, readers[0], 1) == 0;
    return fits ? std::optional(readers[0]) : std::nullopt;
  }

  // Nothing if our kernel cannot run it in one piece.
  std::optional<Launch> carrying(Launch product, const Launch* prologue, const Launch* epilogue) const {
    const OpDef& op = *fused_product_op(*product.op);
    const BufferId result = product.outputs[0].buffer;
    std::vector<Launch> steps;
    std::set<BufferId> hidden;
    if (prologue != nullptr) {
      steps.push_back(*prologue);
      hidden.insert(product.inputs[0].buffer);
    }
    steps.push_back(std::move(product));
    if (epilogue != nullptr) {
      steps.push_back(*epilogue);
      if (users_[result].readers.size() == 1 && !host_result(steps.rbegin()[1], steps.back())) hidden.insert(result);
    }
    Launch compound = make_compound(op, std::move(steps), program_, hidden);
    if (bytes_while(compound) > most_bytes_) return std::nullopt;
    return matrix_recipe(compound, device_) ? std::optional(std::move(compound)) : std::nullopt;
  }

  // If the steps run one by one, the result needs a place. An output of the epilogue will do, which then works in
  // place.
  bool host_result(Launch& product, Launch& epilogue) const {
    View& result = product.outputs[0];
    View& read = *std::ranges::find(epilogue.inputs, result.buffer, &View::buffer);
    const auto host = std::ranges::find_if(
        epilogue.outputs, [&](const View& output) { return can_overwrite(program_, epilogue, read, output); });
    if (host == epilogue.outputs.end()) return false;
    result.buffer = read.buffer = host->buffer;
    return true;
  }

  void carry_passes(int index, const std::set<BufferId>& on_load) {
    Launch& product = launches_[index];
    Launch* const prologue = on_load.contains(product.inputs[0].buffer) ? find_prologue(index) : nullptr;
    const auto put = [&](int place, Launch compound) {
      if (prologue != nullptr) remove(*prologue);
      remove(product);
      launches_[place] = std::move(compound);
    };
    if (const std::optional<int> after = find_epilogue(index, on_load)) {
      Launch& epilogue = launches_[*after];
      const std::optional<int> place = meeting_place(index, *after);
      const bool may_meet = place && (prologue == nullptr || (place == index && !conflict(*prologue, epilogue)));
      if (std::optional<Launch> compound = may_meet ? carrying(product, prologue, &epilogue) : std::nullopt) {
        remove(epilogue);
        return put(place.value_or(index), std::move(*compound));
      }
    }
    if (prologue != nullptr) put(index, carrying(product, prologue, nullptr).value());
  }

  void share_rows(int index) {
    const Launch& first = launches_[index];
    if (!reduced_shape(first)) return;
    const auto& kernel = first.get<FusedKernel>();
    for (int next = index + 1; next < std::ssize(launches_) && is_pass(launches_[next]); ++next) {
      const Launch& second = launches_[next];
      if (second.get<FusedKernel>().domain != kernel.domain || !conflict(first, second)) continue;
      // A block has only its own rows of what the first pass writes.
      const auto is_in_own_rows = [&](const View& view) {
        return !writes(first, view.buffer) || std::ranges::count(first.outputs, view) > 0;
      };
      const auto is_apart = [&](const View& view) { return !reads(first, view.buffer) && !writes(first, view.buffer); };
      const std::optional<int> place = meeting_place(index, next);
      if (place && std::ranges::all_of(second.inputs, is_in_own_rows) &&
          std::ranges::all_of(second.outputs, is_apart) && writes_only_temporaries(program_, first) &&
          writes_only_temporaries(program_, second) && can_share_rows(first, second, device_)) {
        Launch compound = make_compound(kFusedRows, {first, second}, program_);
        remove(launches_[index]);
        remove(launches_[next]);
        launches_[*place] = std::move(compound);
      }
      return;
    }
  }

  // The least that the arena holds while the launch runs, whatever is recomputed.
  int64_t bytes_while(const Launch& launch) const {
    std::set<BufferId> buffers;
    for (const View& input : launch.inputs) buffers.insert(input.buffer);
    std::set<BufferId> overwritten;
    for (const View& output : launch.outputs) {
      const auto dying = std::ranges::find_if(launch.inputs, [&](const View& input) {
        return !overwritten.contains(input.buffer) && can_overwrite(program_, launch, input, output);
      });
      dying == launch.inputs.end() ? buffers.insert(output.buffer) : overwritten.insert(dying->buffer);
    }
    int64_t total = launch.op->kind == OpKind::kCollective ? 0 : target_.workspace_bytes(launch);
    for (const BufferId id : buffers)
      total += program_.buffers[id].kind == BufferKind::kState ? 0 : program_.buffers[id].bytes;
    return total;
  }

  // Where two launches can run together: at either one's place.
  std::optional<int> meeting_place(int first, int second) const {
    if (can_move(program_, second, first)) return first;
    return can_move(program_, first, second) ? std::optional(second) : std::nullopt;
  }

  Program& program_;
  std::vector<Launch>& launches_;
  const DeviceInfo& device_;
  const Target& target_;
  int64_t most_bytes_ = 0;    // The limit on the bytes_while() of a compound.
  std::vector<Users> users_;  // As before any compound was formed.
};

}  // namespace

void combine(Program& program, const DeviceInfo& device, const Target& target) {
  Combiner(program, device, target).run();
}

}  // namespace traind::gpu
