#include "engine/backends/gpu/step_counts.h"

#include "engine/backends/gpu/layers/families.h"
#include "engine/backends/gpu/layers/mma.h"
#include "engine/backends/gpu/library_attention.h"
#include "engine/backends/gpu/target.h"
#include "engine/ops/convolution.h"
#include "engine/ops/matmul.h"
#include "engine/passes/compound.h"

namespace traind::gpu {
namespace {

bool has_libraries(const DeviceInfo& device) { return device.architecture.starts_with("sm_"); }

bool suits_library(const Launch& launch) {
  return launch.op == &kMatmul || launch.attributes.type() == typeid(Convolution) || cudnn_takes_attention(launch);
}

std::vector<KernelCount> kernels_of(const Launch& launch, size_t count, bool uses_matrix_instructions) {
  std::vector<KernelCount> kernels{{launch.bytes(), launch.flops(), uses_matrix_instructions}};
  kernels.resize(count);
  return kernels;
}

void append(std::vector<KernelCount>& kernels, const std::vector<KernelCount>& more) {
  kernels.insert(kernels.end(), more.begin(), more.end());
}

}  // namespace

std::vector<KernelCount> count_kernels(const Launch& launch, const DeviceInfo& device, Winner winner) {
  if (launch.op->kind == OpKind::kCollective) return {};
  if (is_only_passes(launch)) return kernels_of(launch, 1, false);
  if (has_libraries(device) && suits_library(launch)) {
    return kernels_of(launch, 1, launch.inputs[0].dtype != DType::kF32 && !is_depthwise(launch));
  }

  // Our kernel on matrix instructions is taken to beat our plain one.
  const Compound* const compound = compound_of(launch);
  const bool is_taken_apart = compound != nullptr && winner == Winner::kLibraries && has_libraries(device);
  const std::optional<Recipe> matrix = is_taken_apart ? std::nullopt : matrix_recipe(launch, device);
  if (matrix) return kernels_of(launch, matrix->dispatches.size(), true);
  if (compound == nullptr) return kernels_of(launch, recipe_for(launch, device).dispatches.size(), false);

  std::vector<KernelCount> kernels;
  for (const Step& step : compound->steps) append(kernels, count_kernels(step.launch, device, winner));
  return kernels;
}

std::vector<KernelCount> count_kernels(const Program& program, const DeviceInfo& device, Winner winner) {
  std::vector<KernelCount> kernels;
  for (const Launch& launch : program.launches) append(kernels, count_kernels(launch, device, winner));
  return kernels;
}

}  // namespace traind::gpu
