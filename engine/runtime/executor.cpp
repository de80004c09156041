#include "engine/runtime/executor.h"

#include "base/error.h"

namespace traind {

Executor::Executor(const ProgramPlan& plan, State& state, Arena& arena) : allocator_(arena.allocator()) {
  if (arena.bytes() < plan.arena_bytes) {
    fail(ErrorCode::kInternal, "the plan needs an arena of {} bytes, not {}", plan.arena_bytes, arena.bytes());
  }
  std::vector<std::byte*> starts;
  for (const Buffer& buffer : plan.program.buffers) {
    const bool is_state = buffer.kind == BufferKind::kState;
    starts.push_back(is_state ? state.address(buffer.name) : arena.data() + plan.offsets[starts.size()]);
    if (!is_state && buffer.kind != BufferKind::kTemporary) ports_.push_back({buffer, starts.back()});
  }

  const auto locate = [&](const View& view) { return starts[view.buffer] + view.layout.offset * size_of(view.dtype); };
  for (const Launch& launch : plan.program.launches) {
    Addresses addresses{.workspace = launch.workspace ? starts[*launch.workspace] : nullptr};
    for (const View& view : launch.inputs) addresses.inputs.push_back(locate(view));
    for (const View& view : launch.outputs) addresses.outputs.push_back(locate(view));
    launches_.push_back(
        {allocator_.backend().compile(launch), std::move(addresses), plan.live_bytes[launches_.size()]});
  }
}

void Executor::write(std::string_view input, std::span<const std::byte> bytes) {
  allocator_.backend().upload(bytes, port(BufferKind::kInput, input, bytes.size()));
}

void Executor::read(std::string_view output, std::span<std::byte> bytes) const {
  allocator_.backend().download(port(BufferKind::kOutput, output, bytes.size()), bytes);
}

float Executor::read_scalar(std::string_view output) const {
  float value = 0;
  read(output, std::as_writable_bytes(std::span(&value, 1)));
  return value;
}

void Executor::run() {
  int64_t live_bytes = 0;
  for (const BoundLaunch& launch : launches_) {
    allocator_.count_tensors(launch.live_bytes - live_bytes);
    live_bytes = launch.live_bytes;
    launch.kernel->run(launch.addresses);
  }
  allocator_.count_tensors(-live_bytes);
}

std::byte* Executor::port(BufferKind kind, std::string_view name, size_t bytes) const {
  for (const auto& [buffer, address] : ports_) {
    if (buffer.kind == kind && buffer.name == name && std::cmp_equal(buffer.bytes, bytes)) return address;
  }
  fail(ErrorCode::kInternal, "the program has no {} named {} of {} bytes",
       kind == BufferKind::kInput ? "input" : "output", name, bytes);
}

}  // namespace traind
