#include "engine/runtime/host_backend.h"

#include <sys/mman.h>

#include <chrono>
#include <cstring>

#include "base/error.h"
#include "base/text.h"
#include "engine/runtime/allocator.h"

namespace traind {
namespace {

class HostProgram final : public LoadedProgram {
 public:
  HostProgram(Backend& backend, const std::unique_ptr<Exchange>& exchange, const ProgramPlan& plan, Binding binding)
      : binding_(std::move(binding)), live_bytes_(plan.live_bytes), staging_(plan.staging_bytes) {
    for (const Launch& launch : plan.program.launches) {
      const bool is_collective = launch.op->kind == OpKind::kCollective;
      kernels_.push_back(is_collective ? make_collective(launch, exchange) : backend.compile(launch));
    }
  }

  void write(int input, std::span<const std::byte> bytes) override {
    std::ranges::copy(bytes, binding_.inputs[input].address);
  }

  void run(int turn, Allocator& allocator, std::span<double> seconds) override {
    using Clock = std::chrono::steady_clock;
    int64_t live_bytes = 0;
    for (size_t launch = 0; launch < kernels_.size(); ++launch) {
      allocator.count_tensors(live_bytes_[launch] - live_bytes);
      live_bytes = live_bytes_[launch];
      const Clock::time_point start = Clock::now();
      kernels_[launch]->run(binding_.launches[launch]);
      if (!seconds.empty()) seconds[launch] = std::chrono::duration<double>(Clock::now() - start).count();
    }
    allocator.count_tensors(-live_bytes);
    for (const BoundOutput& output : binding_.outputs) {
      std::copy_n(output.address, output.bytes, &staging_[output.staging_offsets[turn]]);
    }
  }

  void read(int turn, int output, std::span<std::byte> bytes) override {
    std::copy_n(&staging_[binding_.outputs[output].staging_offsets[turn]], bytes.size(), bytes.data());
  }

 private:
  Binding binding_;
  std::vector<int64_t> live_bytes_;
  std::vector<std::byte> staging_;
  std::vector<std::unique_ptr<Kernel>> kernels_;
};

}  // namespace

std::unique_ptr<LoadedProgram> HostBackend::load(const ProgramPlan& plan, Binding binding) {
  return std::make_unique<HostProgram>(*this, exchange_, plan, std::move(binding));
}

// A mapping, unlike malloc's memory, goes back to the system the moment it is freed.
DeviceMemory HostBackend::allocate(int64_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) fail(ErrorCode::kResourceExhausted, "the system refused {} of memory", format_bytes(bytes));
  madvise(memory, bytes, MADV_HUGEPAGE);  // Only a hint.
  auto* start = static_cast<std::byte*>(memory);
  constexpr int64_t kSmallestPage = 4096;
  constexpr int64_t kWorthSharing = 16 << 20;  // The system clears each page as it is touched.
#pragma omp parallel for schedule(static) if (bytes >= kWorthSharing)
  for (int64_t offset = 0; offset < bytes; offset += kSmallestPage) start[offset] = {};
  return {start, [bytes](std::byte* address) { munmap(address, bytes); }};
}

void HostBackend::upload(std::span<const std::byte> from, std::byte* to) { std::memcpy(to, from.data(), from.size()); }

void HostBackend::download(const std::byte* from, std::span<std::byte> to) { std::memcpy(to.data(), from, to.size()); }

}  // namespace traind
