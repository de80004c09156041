#pragma once

#include "engine/backends/gpu/driver.h"
#include "tests/emulator/abi.h"

namespace traind::emulator {

// Makes a shared library with the compiler that built this program.
class HostCompiler final : public gpu::Compiler {
 public:
  std::string identity() const override;
  std::string compile(const std::string& source, const gpu::DeviceInfo& device) const override;
};

struct LoadedKernel {
  std::shared_ptr<void> library;  // So that queued work may outlive its module.
  std::string name;
  Entry entry;
  std::vector<std::span<std::byte>> shared_arrays;
};

// What Module::find gives is a LoadedKernel.
std::unique_ptr<gpu::Module> load_module(const std::string& binary);

}  // namespace traind::emulator
