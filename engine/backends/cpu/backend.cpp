#include "engine/backends/cpu/backend.h"

#include <map>

#include "base/error.h"
#include "engine/backends/cpu/kernels.h"
#include "engine/ops/attention.h"
#include "engine/ops/convolution.h"
#include "engine/ops/gather.h"
#include "engine/ops/matmul.h"
#include "engine/ops/pooling.h"
#include "engine/runtime/host_backend.h"

namespace traind {
namespace cpu {
namespace {

using Factory = KernelPtr (*)(const Launch& launch);

KernelPtr choose_convolution(const Launch& launch) {
  KernelPtr depthwise = make_depthwise(launch);
  return depthwise ? std::move(depthwise) : make_convolution(launch);
}

KernelPtr choose_kernel(const Launch& launch) {
  static const std::map<const OpDef*, Factory> factories{
      {&kFused, make_fused},
      {&kMatmul, make_matmul},
      {&kConv, choose_convolution},
      {&kConvInputGradient, choose_convolution},
      {&kConvWeightGradient, choose_convolution},
      {&kMaxPool, make_pool},
      {&kMaxPoolGradient, make_pool},
      {&kAveragePool, make_pool},
      {&kAveragePoolGradient, make_pool},
      {&kAttention, make_attention},
      {&kAttentionGradient, make_attention},
      {&kAttentionBiasGradient, make_attention},
      {&kGather, make_gather},
      {&kGatherGradient, make_gather},
  };
  const auto found = factories.find(launch.op);
  const auto is_foreign = [](const View& view) { return is_float(view.dtype) && view.dtype != DType::kF32; };
  if (found == factories.end() || std::ranges::any_of(launch.inputs, is_foreign) ||
      std::ranges::any_of(launch.outputs, is_foreign)) {
    fail(ErrorCode::kUnimplemented, "{}: the CPU has no {} kernel for these types", launch.label, launch.op->name);
  }
  return found->second(launch);
}

class CpuBackend final : public HostBackend {
 public:
  int64_t workspace_bytes(const Launch& launch) const override { return choose_kernel(launch)->workspace_bytes(); }

  std::unique_ptr<Kernel> compile(const Launch& launch) override {
    KernelPtr kernel = choose_kernel(launch);
    kernel->prepare();
    return kernel;
  }
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Backend> make_cpu_backend() { return std::make_unique<cpu::CpuBackend>(); }

}  // namespace traind
