#pragma once

#include <filesystem>

#include "engine/backends/gpu/driver.h"

namespace traind::gpu {

struct BackendOptions {
  std::filesystem::path cache_folder;  // For compiled kernels and the tuner's choices. Empty: nothing is kept.
};

class GpuBackend : public Backend {
 public:
  virtual Driver& driver() = 0;

  // Compiles our own kernels for many programs at once, which is quicker than each on its own when they are small.
  virtual void compile_ahead(std::span<const ProgramPlan> plans) = 0;
};

// Opens device `index` of the platform, which must outlive the result.
std::unique_ptr<GpuBackend> make_backend(Platform& platform, int index, BackendOptions options = {});

}  // namespace traind::gpu
