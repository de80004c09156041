#pragma once

// All that the GPU back end needs from a vendor. CUDA, HIP and the tests' emulator implement it.
// Failures throw a DeviceError, or kResourceExhausted for a lack of memory. Both name the call and the vendor's reason.

#include <map>

#include "base/error.h"
#include "base/gpu_features.h"
#include "engine/backends/gpu/recipe.h"
#include "engine/runtime/backend.h"

namespace traind::gpu {

// A vendor's call failed. A fault can corrupt the whole context, so a new process may succeed where this one cannot.
struct DeviceError : Error {
  explicit DeviceError(const std::string& message) : Error(ErrorCode::kUnavailable, message) {}
};

// Compiles kernel source to a binary. Needs no device, and is thread-safe.
class Compiler {
 public:
  virtual ~Compiler() = default;

  // The compiler's version and options, for the keys of the disk cache.
  virtual std::string identity() const = 0;

  // A failure's message holds the compiler's log.
  virtual std::string compile(const std::string& source, const DeviceInfo& device) const = 0;
};

// Work on a stream runs in order. The streams are ordered only by events.
enum class Stream { kCompute, kCopy, kExchange };
constexpr int kStreams = 3;

class Event {
 public:
  virtual ~Event() = default;
  virtual void record(Stream stream) = 0;

  // hold() and wait() refer to the last record(), and do not wait if there was none.
  virtual void hold(Stream stream) = 0;  // Makes the stream's later work wait for the event.
  virtual void wait() = 0;               // Blocks the host until the event has happened.

  // wait() must have been called on this event and on `start`.
  virtual double seconds_since(const Event& start) const = 0;
};

// A loaded binary.
class Module {
 public:
  using Function = void*;

  virtual ~Module() = default;
  virtual Function find(const std::string& name) = 0;
};

// Captured work of the compute stream, with its arguments frozen.
class CapturedGraph {
 public:
  virtual ~CapturedGraph() = default;

  // If it throws, it has queued none of the work.
  virtual void replay() = 0;
};

// One way in which a vendor's library can run a launch. It is deterministic, and runs on the compute stream.
struct Candidate {
  std::string name;  // Equal in every process with this version of the library, so that a choice can be stored.
  std::function<std::unique_ptr<Kernel>()> build;
};

// Filters candidates by name. A library prepares only the wanted ones, as each may take a second to compile.
using Wanted = std::function<bool(const std::string& name)>;

// One of a vendor's libraries.
struct Library {
  std::string name;     // "cuDNN".
  std::string version;  // Empty if it cannot be loaded.
  std::string problem;  // Why the library cannot be used, and the remedy. Empty if it works.

  // Returns the library's kernels for the launch that fit in `workspace_bytes`, the most promising first. Null unless
  // the library has kernels and works.
  std::function<std::vector<Candidate>(const Launch& launch, int64_t workspace_bytes, const Wanted& wanted)> candidates;
};

// A vendor's library of collectives, connected to the other ranks' devices.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // Queues an in-place all-reduce of device memory on the exchange stream, with the meaning of Ranks::sum().
  virtual void sum(std::span<float> values) = 0;

  // Throws if the library has aborted. Queued all-reduces then end, and leave undefined values.
  virtual void check() = 0;
};

// One open device, used from one thread. It must outlive every object that it makes.
class Driver {
 public:
  virtual ~Driver() = default;

  virtual const DeviceInfo& info() const = 0;
  virtual int64_t free_bytes() = 0;

  // When this is true, a library that reports an internal error may only be out of memory.
  bool is_nearly_full() { return free_bytes() < 256 << 20; }

  // Device and pinned memory are not zeroed. Freeing either waits for all queued work.
  virtual DeviceMemory allocate(int64_t bytes) = 0;
  virtual DeviceMemory allocate_pinned(int64_t bytes) = 0;

  // copy() and fill() are asynchronous. Host memory must be pinned, and stay unchanged until the copy has run.
  virtual void copy(Stream stream, const std::byte* from, std::byte* to, int64_t bytes) = 0;
  virtual void fill(std::byte* to, uint8_t value, int64_t bytes) = 0;

  // Queues a kernel. Unless `sizes` is empty, it is a struct that follows the pointers, by value.
  virtual void launch(Module::Function function, const Grid& grid, std::span<std::byte* const> pointers,
                      std::span<const uint64_t> sizes) = 0;

  virtual std::unique_ptr<Module> load(const std::string& binary) = 0;
  virtual std::unique_ptr<Event> make_event() = 0;

  // Records what `queue_work` puts on the compute stream, without running it.
  virtual std::unique_ptr<CapturedGraph> capture(const std::function<void()>& queue_work) = 0;

  // Whether releases of this vendor's runtime have got graphs wrong without a word: see graph_trial.h.
  virtual bool graphs_need_trial() const { return false; }

  // The libraries of kernels that have not been turned off, whether or not they work.
  virtual std::span<const Library> libraries() const { return {}; }

  // Blocks until all ranks have called it. If any lacks a library of collectives, all throw kUnimplemented, saying why.
  virtual std::unique_ptr<Communicator> connect(Ranks& ranks) = 0;

  // The versions of the driver and the runtime, for the keys of stored choices.
  virtual std::string identity() const = 0;

  // What the vendor reports of the device, for people. Each value is JSON.
  virtual std::map<std::string, std::string> properties() const { return {}; }
};

// A vendor's entry point. Making one needs no driver.
class Platform {
 public:
  virtual ~Platform() = default;

  // Throws kUnavailable, saying why, if there is no driver or no device.
  virtual std::vector<DeviceInfo> devices() = 0;
  virtual std::unique_ptr<Driver> open(int index, const GpuFeatures& disabled) = 0;
  virtual const Compiler& compiler() = 0;

  virtual std::string driver_version() const { return {}; }

  // Loads every library that the platform could use, to report its version. Opens no device, so none has candidates.
  virtual std::vector<Library> libraries() const { return {}; }

  // Returns and clears the name of the last release call that failed, or null. Destructors cannot throw such failures.
  virtual const char* take_failed_release() { return nullptr; }

  // The workspace that plans grant the libraries for the launch. A pure function, which needs no device.
  virtual int64_t library_workspace_bytes(const Launch& launch, const DeviceInfo& device) const = 0;
};

}  // namespace traind::gpu

// What a vendor's module exports. The platform lives until the process ends.
extern "C" traind::gpu::Platform* traind_gpu_platform();
