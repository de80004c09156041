#pragma once

#include <filesystem>
#include <map>

#include "engine/backends/gpu/driver.h"

namespace traind::gpu {

// Maps the signature (op, shapes and strides) of each launch of a kKernel op to the name of the kernel that runs it.
using Choices = std::map<std::string, std::string>;

using Report = std::function<void(const std::string& line)>;

struct BackendOptions {
  std::filesystem::path cache_folder;  // Holds compiled kernels and tuning results. If it is empty, nothing is cached.

  // The choices() of an earlier attempt, so that this attempt gives bitwise equal results. If a pinned kernel is no
  // longer available, its launch gets a new choice, with a warning.
  Choices pinned_choices;

  Report log = [](const std::string&) {};
  // Called for anything that makes the device slower than it should be.
  Report warn = [](const std::string&) {};
  // Called from another thread, with the reason, when a library hangs or crashes. It must end the process.
  Report abandon = [](const std::string&) { std::abort(); };

  GpuFeatures disabled;
  // For tests of our kernels on matrix instructions: each that passes its check is used, whether or not it is fastest.
  bool prefers_matrix = false;
  bool isolate_tensors = false;  // See Backend::isolates_tensors().
};

// Thrown when this process can no longer use the device. The faulty kernel is recorded, so a new process will skip it.
struct RestartNeeded : Error {
  explicit RestartNeeded(const std::string& message) : Error(ErrorCode::kUnavailable, message) {}
};

struct BackendStats {
  int64_t loaded_kernels = 0;
  int64_t compiled_kernels = 0;  // The loaded kernels that were not in the disk cache.
  int64_t tuned_launches = 0;
  int64_t wrong_candidates = 0;  // Kernels that failed or disagreed with our plain one, and were excluded.
};

// Loading a program compiles, tunes and captures it. Load it after its state has been filled: see Tuner.
class GpuBackend : public Backend {
 public:
  virtual Driver& driver() = 0;
  virtual BackendStats stats() const = 0;

  // The pinned choices, and the choices made for all programs loaded so far.
  virtual const Choices& choices() const = 0;

  // Adds to BackendOptions::pinned_choices.
  virtual void pin(const Choices& choices) = 0;

  // Compiles our own kernels for many programs at once, which is quicker than each on its own when they are small.
  virtual void compile_ahead(std::span<const ProgramPlan> plans) = 0;
};

// The warning for a library of kernels that has a problem.
std::string slowdown_warning(const Library& library);

// Opens device `index` of the platform, which must outlive the result.
std::unique_ptr<GpuBackend> make_backend(Platform& platform, int index, BackendOptions options = {});

}  // namespace traind::gpu
