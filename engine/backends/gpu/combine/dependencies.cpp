#include "engine/backends/gpu/combine/dependencies.h"

#include <ranges>

#include "engine/backends/gpu/combine/pass_builder.h"

namespace traind::gpu {

bool reads(const Launch& launch, BufferId buffer) {
  return std::ranges::count(launch.inputs, buffer, &View::buffer) > 0;
}

bool writes(const Launch& launch, BufferId buffer) {
  return std::ranges::count(launch.outputs, buffer, &View::buffer) > 0;
}

bool conflict(const Launch& a, const Launch& b) {
  return std::ranges::any_of(a.outputs,
                             [&](const View& view) { return reads(b, view.buffer) || writes(b, view.buffer); }) ||
         std::ranges::any_of(b.outputs, [&](const View& view) { return reads(a, view.buffer); });
}

bool writes_only_temporaries(const Program& program, const Launch& launch) {
  return std::ranges::all_of(
      launch.outputs, [&](const View& view) { return program.buffers[view.buffer].kind == BufferKind::kTemporary; });
}

bool can_move(const Program& program, int moved, int target) {
  for (int index = std::min(moved, target) + 1; index < std::max(moved, target); ++index) {
    if (conflict(program.launches[moved], program.launches[index])) return false;
  }
  return true;
}

int layers_between(const Program& program, int first, int last, int most) {
  int count = 0;
  for (int index = first + 1; index < last && count < most; ++index) count += is_pass(program.launches[index]) ? 0 : 1;
  return count;
}

std::vector<Users> find_users(const Program& program) {
  std::vector<Users> users(program.buffers.size());
  for (int index = 0; const Launch& launch : program.launches) {
    const auto note = [&](std::vector<int>& launches) {
      if (launches.empty() || launches.back() != index) launches.push_back(index);
    };
    for (const View& view : launch.inputs) note(users[view.buffer].readers);
    for (const View& view : launch.outputs) note(users[view.buffer].writers);
    ++index;
  }
  return users;
}

void remove(Launch& launch) { launch = {&kFused, FusedKernel{}}; }

void sweep(Program& program) {
  std::vector<bool> is_read(program.buffers.size());
  const auto is_needed = [&](const View& view) {
    return is_read[view.buffer] || program.buffers[view.buffer].kind != BufferKind::kTemporary;
  };
  for (Launch& launch : program.launches | std::views::reverse) {
    if (is_pass(launch) && !std::ranges::all_of(launch.outputs, is_needed)) {
      launch = without_stores(launch, std::not_fn(is_needed));
    }
    for (const View& view : launch.inputs) is_read[view.buffer] = true;
  }
  std::erase_if(program.launches, [](const Launch& launch) { return launch.outputs.empty(); });
}

}  // namespace traind::gpu
