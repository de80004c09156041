#pragma once

// All that the GPU back end needs from a vendor. CUDA, HIP and the tests' emulator implement it.
// Failures throw a DeviceError, or kResourceExhausted for a lack of memory. Both name the call and the vendor's reason.

#include <map>

#include "base/error.h"
#include "base/gpu_features.h"
#include "engine/backends/gpu/recipe.h"
#include "engine/runtime/backend.h"

namespace traind::gpu {

// A vendor's call failed. Another process may have better luck, as a fault can spoil the whole context.
struct DeviceError : Error {
  explicit DeviceError(const std::string& message) : Error(ErrorCode::kUnavailable, message) {}
};

// Source to binary. Needs no device, and is thread-safe.
class Compiler {
 public:
  virtual ~Compiler() = default;

  // Its version and options, for the keys of the disk cache.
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

  // Each of these is about the last record(), and is at once satisfied if there was none.
  virtual void hold(Stream stream) = 0;  // The stream's later work waits for it.
  virtual void wait() = 0;               // The host waits for it.

  // Both must have been waited for.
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
  std::string name;  // The same in every process with this library's version, so that a choice can be stored.
  std::function<std::unique_ptr<Kernel>()> build;
};

// Whether a candidate's name is of interest. A library prepares no other, as that may take a second of compiling.
using Wanted = std::function<bool(const std::string& name)>;

// One of a vendor's libraries.
struct Library {
  std::string name;     // "cuDNN".
  std::string version;  // Empty if it cannot be loaded.
  std::string problem;  // Why it cannot be used, and the remedy. Empty if it works.

  // Its kernels for the launch that fit in `workspace_bytes`, the likeliest first. Set if it has kernels and works.
  std::function<std::vector<Candidate>(const Launch& launch, int64_t workspace_bytes, const Wanted& wanted)> candidates;
};

// A vendor's library of collectives, connected to the other ranks' devices.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // Queues Ranks::sum() of the device's memory on the exchange stream.
  virtual void sum(std::span<float> values) = 0;

  // Throws if the library has given up. Its queued sums then end, with any values.
  virtual void check() = 0;
};

// One open device, used from one thread. It outlives all that it makes.
class Driver {
 public:
  virtual ~Driver() = default;

  virtual const DeviceInfo& info() const = 0;
  virtual int64_t free_bytes() = 0;

  // A library that fails then may only lack memory, though it reports an internal error.
  bool is_nearly_full() { return free_bytes() < 256 << 20; }

  // Neither is zeroed. Freeing either waits for all queued work.
  virtual DeviceMemory allocate(int64_t bytes) = 0;
  virtual DeviceMemory allocate_pinned(int64_t bytes) = 0;

  // These queue work and return. Host memory must be pinned, and stay as it is until the copy has run.
  virtual void copy(Stream stream, const std::byte* from, std::byte* to, int64_t bytes) = 0;
  virtual void fill(std::byte* to, uint8_t value, int64_t bytes) = 0;

  // Queues a kernel. Unless `sizes` is empty, it is a struct that follows the pointers, by value.
  virtual void launch(Module::Function function, const Grid& grid, std::span<std::byte* const> pointers,
                      std::span<const uint64_t> sizes) = 0;

  virtual std::unique_ptr<Module> load(const std::string& binary) = 0;
  virtual std::unique_ptr<Event> make_event() = 0;

  // Records what `queue_work` puts on the compute stream, without running it. Null if the vendor cannot.
  virtual std::unique_ptr<CapturedGraph> capture(const std::function<void()>& queue_work) = 0;

  // The libraries of kernels that have not been turned off, whether or not they work.
  virtual std::span<const Library> libraries() const { return {}; }

  // Waits for all ranks to do the same. If any lacks a library of collectives, all throw kUnimplemented, saying why.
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

  // Loads every library that it could use, to tell its version. Opens no device, so none has candidates.
  virtual std::vector<Library> libraries() const { return {}; }

  // The last call that failed to release something since this was last asked, as a destructor cannot throw.
  virtual const char* take_failed_release() { return nullptr; }

  // The workspace that plans grant the libraries for the launch. A pure function, which needs no device.
  virtual int64_t library_workspace_bytes(const Launch& launch, const DeviceInfo& device) const = 0;
};

}  // namespace traind::gpu

// What a vendor's module exports. The platform lives until the process ends.
extern "C" traind::gpu::Platform* traind_gpu_platform();
