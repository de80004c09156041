#include "engine/runtime/allocator.h"

namespace traind {

void Allocator::Gauge::add(int64_t bytes) {
  const int64_t total = now + bytes;
  if (total > most) most = total;  // Set before `now`, so that no reader sees a value above its maximum.
  if (total > recent) recent = total;
  now = total;
}

DeviceMemory Allocator::take(int64_t bytes) {
  if (bytes == 0) return {};
  DeviceMemory memory = backend_.allocate(bytes);
  auto counted_free = [this, bytes, free = memory.get_deleter()](std::byte* address) {
    free(address);
    cached_.add(-bytes);
  };
  cached_.add(bytes);
  return {memory.release(), std::move(counted_free)};
}

void Arena::reserve(int64_t bytes) {
  if (bytes <= bytes_) return;
  release();
  memory_ = allocator_.take(bytes);
  bytes_ = bytes;
}

void Arena::release() {
  memory_.reset();
  bytes_ = 0;
}

}  // namespace traind
