#pragma once

#include <set>

#include "tests/emulator/heap.h"
#include "tests/stand_ins/calls.h"
#include "tests/stand_ins/memory_ledger.h"
#include "tests/stand_ins/streams.h"

namespace traind::stand_ins {

enum class Vendor { kNvidia, kAmd };

constexpr int lanes_of(Vendor vendor) { return vendor == Vendor::kNvidia ? 32 : 64; }
constexpr std::string_view architecture_of(Vendor vendor) { return vendor == Vendor::kNvidia ? "sm_90" : "gfx90a"; }

class Context;

struct Stream {
  Context& context;
  int number;
};

// The libraries are given the runtime's streams.
Handles<Stream>& streams();

// What one process has on one GPU. One thread at a time may use it.
class Context {
 public:
  // Takes the context's own memory.
  Context(Vendor vendor, int bus);

  int64_t free_bytes() const { return ledger_.free_bytes(); }
  void* allocate(int64_t bytes);
  void* allocate_pinned(int64_t bytes);
  void free(void* start);
  void free_pinned(void* start);
  bool is_on_device(const void* start, int64_t bytes) const;
  bool is_pinned(const void* start, int64_t bytes) const;

  // A library's kernels take memory when one of them is first used, and keep it.
  void load_kernels_of(const std::string& library);

  // Queues the work or, if its stream is being captured, records it. It may touch only device and pinned memory.
  Clock submit(const Stream& stream, Work work);
  // The same for a kernel, which may touch only the device's.
  Clock launch(const Stream& stream, Work work);

  void begin_capture(const Stream& stream);
  std::vector<Work> end_capture(const Stream& stream);
  bool is_capturing() const { return capture_.has_value(); }
  // During a capture, throws and invalidates it.
  void forbid_in_capture();

  Streams& queues() { return queues_; }
  emulator::Multiprocessor& multiprocessor() { return *multiprocessor_; }

 private:
  struct Capture {
    int stream;
    bool is_eager;
    std::vector<Work> work;
    bool is_valid = true;
  };

  void release(emulator::Heap& heap, void* start);

  Vendor vendor_;
  MemoryLedger ledger_;
  emulator::Heap device_;
  emulator::Heap pinned_;
  std::set<std::string> loaded_libraries_;
  Streams queues_;
  std::optional<Capture> capture_;
  std::unique_ptr<emulator::Multiprocessor> multiprocessor_;
};

// The bus numbers of the GPUs that this process may see, in the order of their indices.
const std::vector<int>& visible_gpus(Vendor vendor);

// Each thread has its own current GPU, at first number 0. Its context is made when it is first needed.
void set_current(Vendor vendor, int index);
Context& current(Vendor vendor);

}  // namespace traind::stand_ins
