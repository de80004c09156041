#pragma once

#include "engine/runtime/exchange.h"

namespace traind {

// The base of back ends that compute in host memory. A subclass supplies only the kernels.
class HostBackend : public Backend {
 public:
  std::unique_ptr<LoadedProgram> load(const ProgramPlan& plan, Binding binding) final;
  void join(Ranks& ranks) final { exchange_ = make_host_exchange(ranks); }
  DeviceMemory allocate(int64_t bytes) final;
  void upload(std::span<const std::byte> from, std::byte* to) final;
  void download(const std::byte* from, std::span<std::byte> to) final;

 private:
  std::unique_ptr<Exchange> exchange_;
};

}  // namespace traind
