#include <map>

#include "base/error.h"
#include "engine/backends/gpu/layers/carried.h"
#include "engine/backends/gpu/layers/families.h"
#include "engine/ops/attention.h"
#include "engine/ops/convolution.h"
#include "engine/ops/gather.h"
#include "engine/ops/matmul.h"
#include "engine/ops/pooling.h"

namespace traind::gpu {
namespace {

std::optional<Product> product_of(const Launch& launch) {
  static const std::map<const OpDef*, Product (*)(const Launch&)> products{
      {&kMatmul, matmul_product},
      {&kConv, conv_product},
      {&kConvInputGradient, conv_input_gradient_product},
      {&kConvWeightGradient, conv_weight_gradient_product},
  };
  const auto found = products.find(launch.op);
  if (found == products.end() || is_depthwise(launch)) return std::nullopt;
  return found->second(launch);
}

std::optional<Recipe> carrying_recipe(const Compound& compound, const Step& step, const DeviceInfo& device) {
  const std::optional<MatrixFamily> family = matrix_family(device, step.launch.inputs[0].dtype);
  if (!family) return std::nullopt;
  const std::optional<Product> product = product_of(step.launch);
  if (!product) return std::nullopt;
  const std::optional<Carried> carried = passes_to_carry(compound, step, *product);
  return carried ? gemm_mma_recipe(step.launch, device, *product, *family, *carried) : std::nullopt;
}

}  // namespace

Recipe layer_recipe(const Launch& launch, const DeviceInfo& device) {
  static const std::map<const OpDef*, Recipe (*)(const Launch&, const DeviceInfo&)> recipes{
      {&kMaxPool, pooling_recipe},
      {&kMaxPoolGradient, pooling_recipe},
      {&kAveragePool, pooling_recipe},
      {&kAveragePoolGradient, pooling_recipe},
      {&kAttention, attention_recipe},
      {&kAttentionGradient, attention_gradient_recipe},
      {&kAttentionBiasGradient, attention_bias_gradient_recipe},
      {&kGather, gather_recipe},
      {&kGatherGradient, gather_gradient_recipe},
  };
  if (is_depthwise(launch)) return depthwise_recipe(launch, device);
  if (const auto product = product_of(launch)) return gemm_recipe(launch, device, *product);
  const auto found = recipes.find(launch.op);
  if (found == recipes.end()) fail(ErrorCode::kUnimplemented, "{} has no GPU kernel", launch.op->name);
  return found->second(launch, device);
}

std::optional<Recipe> matrix_recipe(const Launch& launch, const DeviceInfo& device) {
  using Maker = std::optional<Recipe> (*)(const Launch&, const DeviceInfo&, MatrixFamily);
  static const std::map<const OpDef*, Maker> recipes{
      {&kAttention, attention_mma_recipe},
      {&kAttentionGradient, attention_gradient_mma_recipe},
  };
  if (const Step* const step = product_step(launch)) return carrying_recipe(launch.get<Compound>(), *step, device);
  if (launch.inputs.empty()) return std::nullopt;
  const std::optional<MatrixFamily> family = matrix_family(device, launch.inputs[0].dtype);
  if (!family) return std::nullopt;
  if (const auto product = product_of(launch)) return gemm_mma_recipe(launch, device, *product, *family);
  const auto found = recipes.find(launch.op);
  return found == recipes.end() ? std::nullopt : found->second(launch, device, *family);
}

}  // namespace traind::gpu
