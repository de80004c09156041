#include "engine/memory/lifetimes.h"

#include <numeric>

#include "engine/passes/compound.h"

namespace traind {
namespace {

// Whether every read of the input's buffer is at the position that `output` has there.
bool reads_in_step(const Launch& pass, const std::vector<View>& reads, const View& output) {
  const Shape& domain = pass.get<FusedKernel>().domain;
  return std::ranges::all_of(reads, [&](const View& view) {
    return view.dtype == output.dtype && view.layout.strides_over(domain) == output.layout.strides_over(domain);
  });
}

bool is_plainly_stored(const Launch& pass, int64_t output) {
  return std::ranges::any_of(pass.get<FusedKernel>().stores, [&](const Store& store) {
    return store.output == output && store.reduction == Reduction::kNone;
  });
}

// The output must be written by one pass. The input may be read only by it, and by a pass over the same domain that
// comes just before it: a product reads at other positions, and so does its prologue.
bool compound_can_overwrite(const Launch& launch, const Compound& compound, BufferId input, int output) {
  const Argument place{Argument::kOutput, output};
  const auto writes = [&](const Step& step) { return std::ranges::count(step.outputs, place) > 0; };
  const auto writer = std::ranges::find_if(compound.steps, writes);
  if (writer->launch.op != &kFused || launch.op == &kFusedBatch) return false;
  const auto own = std::ranges::find(writer->outputs, place) - writer->outputs.begin();
  if (!is_plainly_stored(writer->launch, own)) return false;
  for (auto step = compound.steps.begin(); step != compound.steps.end(); ++step) {
    std::vector<View> reads;
    for (size_t i = 0; const auto& [kind, index, offset] : step->inputs) {
      if (kind == Argument::kInput && launch.inputs[index].buffer == input) reads.push_back(step->launch.inputs[i]);
      ++i;
    }
    const bool may_read = step == writer || (step + 1 == writer && launch.op == &kFusedRows);
    if (!reads.empty() && !(may_read && reads_in_step(writer->launch, reads, writer->launch.outputs[own])))
      return false;
  }
  return true;
}

}  // namespace

bool is_whole_temporary(const Program& program, const View& view) {
  const Buffer& buffer = program.buffers[view.buffer];
  return buffer.kind == BufferKind::kTemporary && view.layout.is_dense() &&
         TensorType{view.dtype, view.layout.shape}.bytes() == buffer.bytes;
}

bool can_overwrite(const Program& program, const Launch& launch, const View& input, const View& output) {
  const Compound* const compound = compound_of(launch);
  if (launch.op != &kFused && compound == nullptr) return false;
  if (!is_whole_temporary(program, input) || !is_whole_temporary(program, output)) return false;
  if (std::ranges::count(launch.outputs, input.buffer, &View::buffer) > 0) return false;
  const auto index = static_cast<int>(std::ranges::find(launch.outputs, output) - launch.outputs.begin());
  if (compound != nullptr) return compound_can_overwrite(launch, *compound, input.buffer, index);
  std::vector<View> reads = launch.inputs;
  std::erase_if(reads, [&](const View& view) { return view.buffer != input.buffer; });
  return is_plainly_stored(launch, index) && reads_in_step(launch, reads, output);
}

std::vector<Lifetime> find_lifetimes(const Program& program) {
  const int launch_count = static_cast<int>(program.launches.size());
  std::vector<Lifetime> lifetimes(program.buffers.size());
  for (int index = 0; index < launch_count; ++index) {
    const auto touch = [&](BufferId buffer) {
      Lifetime& lifetime = lifetimes[buffer];
      lifetime = {lifetime.empty() ? index : lifetime.begin, index + 1};
    };
    const Launch& launch = program.launches[index];
    for (const View& view : launch.inputs) touch(view.buffer);
    for (const View& view : launch.outputs) touch(view.buffer);
    if (launch.workspace) touch(*launch.workspace);
  }
  for (size_t buffer = 0; buffer < lifetimes.size(); ++buffer) {
    Lifetime& lifetime = lifetimes[buffer];
    switch (program.buffers[buffer].kind) {
      case BufferKind::kState: lifetime = {}; break;
      case BufferKind::kInput: lifetime = {0, std::max(lifetime.end, 1)}; break;
      case BufferKind::kOutput: lifetime.end = launch_count; break;
      case BufferKind::kSlot: lifetime = {0, launch_count}; break;
      case BufferKind::kTemporary: break;
    }
  }
  return lifetimes;
}

std::vector<int> overwrite_dying_inputs(Program& program) {
  std::vector<int> changed;
  std::vector<Lifetime> lifetimes = find_lifetimes(program);
  std::vector<BufferId> replacements(program.buffers.size());
  std::iota(replacements.begin(), replacements.end(), 0);

  for (int index = 0; index < std::ssize(program.launches); ++index) {
    Launch& launch = program.launches[index];
    for (View& view : launch.inputs) view.buffer = replacements[view.buffer];
    for (View& output : launch.outputs) {
      output.buffer = replacements[output.buffer];  // Only a collective writes a whole tensor again.
      const auto dying = std::ranges::find_if(launch.inputs, [&](const View& input) {
        return lifetimes[input.buffer].end == index + 1 && can_overwrite(program, launch, input, output);
      });
      if (dying == launch.inputs.end()) continue;
      lifetimes[dying->buffer].end = lifetimes[output.buffer].end;
      replacements[output.buffer] = dying->buffer;
      output.buffer = dying->buffer;
      if (changed.empty() || changed.back() != index) changed.push_back(index);
    }
  }
  return changed;
}

}  // namespace traind
