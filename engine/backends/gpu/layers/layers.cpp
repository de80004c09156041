#include <map>

#include "base/error.h"
#include "engine/backends/gpu/layers/families.h"
#include "engine/backends/gpu/layers/mma.h"
#include "engine/ops/attention.h"
#include "engine/ops/convolution.h"
#include "engine/ops/matmul.h"
#include "engine/ops/pooling.h"

namespace traind::gpu {

Recipe layer_recipe(const Launch& launch, const DeviceInfo& device) {
  static const std::map<const OpDef*, Recipe (*)(const Launch&, const DeviceInfo&)> recipes{
      {&kMatmul, matmul_recipe},
      {&kConv, conv_recipe},
      {&kConvInputGradient, conv_input_gradient_recipe},
      {&kConvWeightGradient, conv_weight_gradient_recipe},
      {&kMaxPool, pooling_recipe},
      {&kMaxPoolGradient, pooling_recipe},
      {&kAveragePool, pooling_recipe},
      {&kAveragePoolGradient, pooling_recipe},
      {&kAttention, attention_recipe},
      {&kAttentionGradient, attention_gradient_recipe},
  };
  if (is_depthwise(launch)) return depthwise_recipe(launch, device);
  const auto found = recipes.find(launch.op);
  if (found == recipes.end()) fail(ErrorCode::kUnimplemented, "{} has no GPU kernel", launch.op->name);
  return found->second(launch, device);
}

std::optional<Recipe> matrix_recipe(const Launch& launch, const DeviceInfo& device) {
  using Maker = std::optional<Recipe> (*)(const Launch&, const DeviceInfo&, MatrixFamily);
  static const std::map<const OpDef*, Maker> recipes{
      // Attention.
  };
  const auto found = recipes.find(launch.op);
  if (found == recipes.end()) return std::nullopt;
  const std::optional<MatrixFamily> family = matrix_family(device, launch.inputs[0].dtype);
  return family ? found->second(launch, device, *family) : std::nullopt;
}

}  // namespace traind::gpu
