#pragma once

#include <atomic>

#include "engine/runtime/backend.h"

namespace traind {

// The fields mean the same as PyTorch's memory statistics of these names.
struct MemoryStats {
  int64_t allocated = 0;  // Held by live tensors.
  int64_t max_allocated = 0;
  int64_t cached = 0;  // Taken from the device, allocated included.
  int64_t max_cached = 0;
};

// Allocates all of a job's device memory, and counts it. It must outlive that memory. Only stats() is thread-safe.
class Allocator {
 public:
  explicit Allocator(Backend& backend) : backend_(backend) {}

  Backend& backend() const { return backend_; }
  MemoryStats stats() const { return {allocated_.now, allocated_.most, cached_.now, cached_.most}; }

  // Returns the peak of allocated bytes since the last call. Call it only on the thread that calls count_tensors().
  int64_t take_recent_peak() { return allocated_.recent.exchange(allocated_.now); }

  // Takes memory from the device. It counts as cached until it is freed.
  DeviceMemory take(int64_t bytes);

  // Records that tensors of `bytes` became live in taken memory or, if `bytes` is negative, were freed.
  void count_tensors(int64_t bytes) { allocated_.add(bytes); }

 private:
  struct Gauge {
    void add(int64_t bytes);

    std::atomic<int64_t> now = 0;
    std::atomic<int64_t> most = 0;
    std::atomic<int64_t> recent = 0;
  };

  Backend& backend_;
  Gauge allocated_;
  Gauge cached_;
};

// The one block that a phase's programs take turns to use.
class Arena {
 public:
  explicit Arena(Allocator& allocator) : allocator_(allocator) {}

  // Makes the arena at least this large. It never holds two blocks: to grow, it releases first.
  void reserve(int64_t bytes);

  // Hands the block back to the device. Executors that were made on it must not run again.
  void release();

  Allocator& allocator() const { return allocator_; }
  std::byte* data() const { return memory_.get(); }
  int64_t bytes() const { return bytes_; }

 private:
  Allocator& allocator_;
  DeviceMemory memory_;
  int64_t bytes_ = 0;
};

}  // namespace traind
