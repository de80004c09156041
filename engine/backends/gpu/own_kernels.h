#pragma once

#include <unordered_map>

#include "engine/backends/gpu/disk_cache.h"
#include "engine/backends/gpu/driver.h"

namespace traind::gpu {

std::byte* locate(const Argument& argument, const Addresses& addresses);

// Compiles and loads the kernels of recipes, each distinct source once. It must outlive the kernels that it makes.
class OwnKernels {
 public:
  OwnKernels(Driver& driver, const Compiler& compiler, DiskCache cache)
      : driver_(driver), compiler_(compiler), cache_(std::move(cache)) {}

  // Loads the kernels that the launches need and that are not yet loaded, compiling them in batches on all cores.
  void prepare(std::span<const Launch* const> launches);
  void prepare(std::span<const Recipe* const> recipes);

  // Compiles the launch's kernels if prepare() has not, which is much slower than in a batch.
  std::unique_ptr<Kernel> make(const Launch& launch);
  std::unique_ptr<Kernel> make(const Recipe& recipe);

  int64_t loaded_count() const { return std::ssize(functions_); }
  int64_t compiled_count() const { return compiled_count_; }  // Loaded kernels that were not in the disk cache.

 private:
  void load(const std::vector<Dispatch>& dispatches);

  Driver& driver_;
  const Compiler& compiler_;
  DiskCache cache_;
  std::vector<std::unique_ptr<Module>> modules_;
  std::unordered_map<std::string, Module::Function> functions_;  // By entry name.
  int64_t compiled_count_ = 0;
};

}  // namespace traind::gpu
