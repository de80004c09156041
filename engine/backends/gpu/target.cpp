#include "engine/backends/gpu/target.h"

namespace traind::gpu {
namespace {

class GpuTarget final : public Target {
 public:
  GpuTarget(DeviceInfo device, const Platform* platform) : device_(std::move(device)), platform_(platform) {}

  // The plan is made before the tuner has chosen, so it reserves enough for our kernel and for a library's.
  int64_t workspace_bytes(const Launch& launch) const override {
    const int64_t own = recipe_for(launch, device_).workspace_bytes;
    return platform_ == nullptr ? own : std::max(own, platform_->library_workspace_bytes(launch, device_));
  }

  bool stages_inputs() const override { return true; }

  // Tensor cores in 16 bits, as libraries really drive them: some 450 TFLOP/s beside 3 TB/s.
  double flops_per_byte() const override { return 150; }

 private:
  DeviceInfo device_;
  const Platform* platform_;
};

}  // namespace

Recipe recipe_for(const Launch& launch, const DeviceInfo& device) {
  return launch.op == &kFused ? fused_recipe(launch, device) : layer_recipe(launch, device);
}

std::unique_ptr<Target> make_target(DeviceInfo device, const Platform* platform) {
  return std::make_unique<GpuTarget>(std::move(device), platform);
}

}  // namespace traind::gpu
