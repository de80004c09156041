#include "engine/backends/gpu/target.h"

#include "engine/backends/gpu/combine/combine.h"
#include "engine/backends/gpu/layers/mma.h"

namespace traind::gpu {
namespace {

class GpuTarget final : public Target {
 public:
  GpuTarget(DeviceInfo device, const Platform* platform) : device_(std::move(device)), platform_(platform) {}

  // The plan is made before the tuner has chosen, so it reserves enough for our kernel and for a library's.
  int64_t workspace_bytes(const Launch& launch) const override {
    if (product_step(launch) != nullptr) return compound_workspace_bytes(launch);
    const int64_t own = recipe_for(launch, device_).workspace_bytes;
    return platform_ == nullptr ? own : std::max(own, platform_->library_workspace_bytes(launch, device_));
  }

  bool stages_inputs() const override { return true; }

  // Tensor cores in 16 bits, as libraries really drive them: some 450 TFLOP/s beside 3 TB/s.
  double flops_per_byte() const override { return 150; }

  void combine(Program& program) const override { gpu::combine(program, device_, *this); }
  void batch(Program& program) const override { batch_small_passes(program, device_); }

 private:
  // Enough for our kernel that does it all, and for the steps one by one.
  int64_t compound_workspace_bytes(const Launch& launch) const {
    const Compound& compound = launch.get<Compound>();
    int64_t bytes = matrix_recipe(launch, device_).value_or(Recipe{}).workspace_bytes;
    for (const Step& step : compound.steps)
      bytes = std::max(bytes, compound.scratch_bytes + workspace_bytes(step.launch));
    return bytes;
  }

  DeviceInfo device_;
  const Platform* platform_;
};

}  // namespace

Recipe recipe_for(const Launch& launch, const DeviceInfo& device) {
  if (launch.op == &kFused) return fused_recipe(launch, device);
  if (launch.op == &kFusedRows) return fused_rows_recipe(launch, device);
  if (launch.op == &kFusedBatch) return fused_batch_recipe(launch, device);
  const Compound* const compound = compound_of(launch);
  if (compound == nullptr) return layer_recipe(launch, device);
  std::vector<Recipe> steps;
  steps.reserve(compound->steps.size());
  for (const Step& step : compound->steps) steps.push_back(recipe_for(step.launch, device));
  return sequence_recipe(*compound, std::move(steps));
}

std::unique_ptr<Target> make_target(DeviceInfo device, const Platform* platform) {
  return std::make_unique<GpuTarget>(std::move(device), platform);
}

}  // namespace traind::gpu
