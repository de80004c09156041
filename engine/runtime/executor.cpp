#include "engine/runtime/executor.h"

#include "base/error.h"

namespace traind {
namespace {

int find_port(const std::vector<Buffer>& ports, std::string_view name, int64_t bytes) {
  const auto found =
      std::ranges::find_if(ports, [&](const Buffer& port) { return port.name == name && port.bytes == bytes; });
  if (found == ports.end()) fail(ErrorCode::kInternal, "the program has no port named {} of {} bytes", name, bytes);
  return static_cast<int>(found - ports.begin());
}

}  // namespace

Executor::Executor(const ProgramPlan& plan, State& state, Arena& arena)
    : allocator_(arena.allocator()), launch_count_(plan.program.launches.size()) {
  if (arena.bytes() < plan.arena_bytes) {
    fail(ErrorCode::kInternal, "the plan needs an arena of {} bytes, not {}", plan.arena_bytes, arena.bytes());
  }
  const std::vector<std::byte*> starts = locate_buffers(plan, state, arena);
  const auto locate = [&](const View& view) { return starts[view.buffer] + view.layout.offset * size_of(view.dtype); };
  Binding binding;
  for (const Launch& launch : plan.program.launches) {
    Addresses& addresses = binding.launches.emplace_back();
    for (const View& view : launch.inputs) addresses.inputs.push_back(locate(view));
    for (const View& view : launch.outputs) addresses.outputs.push_back(locate(view));
    if (launch.workspace) addresses.workspace = starts[*launch.workspace];
  }
  bind_ports(plan.program, starts, binding);
  program_ = allocator_.backend().load(plan, std::move(binding));
}

std::vector<std::byte*> Executor::locate_buffers(const ProgramPlan& plan, State& state, Arena& arena) {
  std::vector<std::byte*> starts;
  for (const Buffer& buffer : plan.program.buffers) {
    if (buffer.kind == BufferKind::kState) {
      starts.push_back(state.address(buffer.name));
    } else if (allocator_.backend().isolates_tensors()) {
      starts.push_back(isolated_buffers_.emplace_back(allocator_.take(buffer.bytes)).get());
    } else {
      starts.push_back(arena.data() + plan.offsets[starts.size()]);
    }
  }
  return starts;
}

void Executor::bind_ports(const Program& program, const std::vector<std::byte*>& starts, Binding& binding) {
  int64_t staged = 0;
  const auto stage = [&](const Buffer& buffer) { return std::exchange(staged, staged + buffer.bytes); };
  for (size_t index = 0; index < starts.size(); ++index) {
    const Buffer& buffer = program.buffers[index];
    if (buffer.kind == BufferKind::kInput) {
      inputs_.push_back(buffer);
      binding.inputs.push_back({starts[index], buffer.bytes});
    } else if (buffer.kind == BufferKind::kSlot) {
      BoundInput& input = binding.inputs[find_port(inputs_, buffer.name, buffer.bytes)];
      input.slot = starts[index];
      input.staging_offset = stage(buffer);
    } else if (buffer.kind == BufferKind::kOutput) {
      outputs_.push_back(buffer);
      binding.outputs.push_back({starts[index], buffer.bytes});
      for (int64_t& offset : binding.outputs.back().staging_offsets) offset = stage(buffer);
    }
  }
}

void Executor::write(std::string_view input, std::span<const std::byte> bytes) {
  program_->write(find_port(inputs_, input, std::ssize(bytes)), bytes);
}

void Executor::write_pinned(std::string_view input, std::span<const std::byte> bytes) {
  program_->write_pinned(find_port(inputs_, input, std::ssize(bytes)), bytes);
}

Ticket Executor::run() {
  program_->run(static_cast<int>(runs_ % kRunsKept), allocator_, {});
  return {runs_++};
}

std::vector<double> Executor::run_timed() {
  std::vector<double> seconds(launch_count_);
  program_->run(static_cast<int>(runs_ % kRunsKept), allocator_, seconds);
  ++runs_;
  return seconds;
}

void Executor::read(Ticket ticket, std::string_view output, std::span<std::byte> bytes) const {
  if (ticket.run < std::max<int64_t>(runs_ - kRunsKept, 0) || ticket.run >= runs_) {
    fail(ErrorCode::kInternal, "run {} is not among the last {} of the {} so far", ticket.run + 1, kRunsKept, runs_);
  }
  program_->read(static_cast<int>(ticket.run % kRunsKept), find_port(outputs_, output, std::ssize(bytes)), bytes);
}

float Executor::read_scalar(Ticket ticket, std::string_view output) const {
  float value = 0;
  read(ticket, output, std::as_writable_bytes(std::span(&value, 1)));
  return value;
}

}  // namespace traind
