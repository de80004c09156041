#include "engine/memory/lifetimes.h"

#include <numeric>

namespace traind {
namespace {

bool is_whole_temporary(const Program& program, const View& view) {
  const Buffer& buffer = program.buffers[view.buffer];
  return buffer.kind == BufferKind::kTemporary && view.layout.is_dense() &&
         TensorType{view.dtype, view.layout.shape}.bytes() == buffer.bytes;
}

}  // namespace

// Every read of the input's buffer must be at the position that is being written.
bool can_overwrite(const Program& program, const Launch& launch, const View& input, const View& output) {
  if (launch.op != &kFused || !is_whole_temporary(program, input) || !is_whole_temporary(program, output)) return false;
  const auto& kernel = launch.get<FusedKernel>();
  const auto is_its_plain_store = [&](const Store& store) {
    return store.reduction == Reduction::kNone && launch.outputs[store.output] == output;
  };
  const auto is_safe = [&](const View& view) {
    return view.buffer != input.buffer || (view.dtype == output.dtype && view.layout.strides_over(kernel.domain) ==
                                                                             output.layout.strides_over(kernel.domain));
  };
  const auto is_written = [&](const View& view) { return view.buffer == input.buffer; };
  return std::ranges::any_of(kernel.stores, is_its_plain_store) && std::ranges::all_of(launch.inputs, is_safe) &&
         std::ranges::none_of(launch.outputs, is_written);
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
