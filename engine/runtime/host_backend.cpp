#include "engine/runtime/host_backend.h"

#include <sys/mman.h>

#include <cstring>

#include "base/error.h"
#include "base/text.h"

namespace traind {

// A mapping, unlike malloc's memory, goes back to the system the moment it is freed.
DeviceMemory HostBackend::allocate(int64_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) fail(ErrorCode::kResourceExhausted, "the system refused {} of memory", format_bytes(bytes));
  madvise(memory, bytes, MADV_HUGEPAGE);  // Only a hint.
  auto* start = static_cast<std::byte*>(memory);
  constexpr int64_t kSmallestPage = 4096;
  for (int64_t offset = 0; offset < bytes; offset += kSmallestPage) start[offset] = {};
  return {start, [bytes](std::byte* address) { munmap(address, bytes); }};
}

void HostBackend::upload(std::span<const std::byte> from, std::byte* to) { std::memcpy(to, from.data(), from.size()); }

void HostBackend::download(const std::byte* from, std::span<std::byte> to) { std::memcpy(to.data(), from, to.size()); }

}  // namespace traind
