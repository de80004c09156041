#include "engine/backends/reference/backend.h"

#include <map>

#include "base/error.h"
#include "engine/backends/reference/kernels.h"
#include "engine/ops/attention.h"
#include "engine/ops/convolution.h"
#include "engine/ops/matmul.h"
#include "engine/ops/pooling.h"
#include "engine/runtime/host_backend.h"
#include "engine/tensor/elements.h"

namespace traind {
namespace reference {
namespace {

using Function = void (*)(const Launch& launch, const Arrays& inputs, Arrays& outputs);

// The address of the view's element `index`, counted densely.
std::byte* element(const View& view, std::byte* start, int64_t index) {
  return start + offset_of(index, view.layout.shape, view.layout.strides) * size_of(view.dtype);
}

Arrays zeros_like(const std::vector<View>& views) {
  Arrays arrays;
  for (const View& view : views) arrays.emplace_back(view.layout.shape.count());
  return arrays;
}

// Unlike real kernels, this one allocates: being obviously right is its only job.
class ReferenceKernel final : public Kernel {
 public:
  ReferenceKernel(Launch launch, Function function) : launch_(std::move(launch)), function_(function) {}

  void run(const Addresses& addresses) override {
    Arrays inputs = zeros_like(launch_.inputs);
    Arrays outputs = zeros_like(launch_.outputs);
    for (size_t n = 0; n < inputs.size(); ++n) {
      const View& view = launch_.inputs[n];
      for (int64_t i = 0; double& value : inputs[n])
        value = load_element(view.dtype, element(view, addresses.inputs[n], i++));
    }
    function_(launch_, inputs, outputs);
    for (size_t n = 0; n < outputs.size(); ++n) {
      const View& view = launch_.outputs[n];
      for (int64_t i = 0; const double value : outputs[n])
        store_element(view.dtype, value, element(view, addresses.outputs[n], i++));
    }
  }

 private:
  Launch launch_;
  Function function_;
};

class ReferenceBackend final : public HostBackend {
 public:
  int64_t workspace_bytes(const Launch& /*launch*/) const override { return 0; }

  std::unique_ptr<Kernel> compile(const Launch& launch) override {
    static const std::map<const OpDef*, Function> functions{
        {&kFused, fused},
        {&kMatmul, matmul},
        {&kConv, conv},
        {&kConvInputGradient, conv_input_gradient},
        {&kConvWeightGradient, conv_weight_gradient},
        {&kMaxPool, max_pool},
        {&kMaxPoolGradient, max_pool_gradient},
        {&kAveragePool, average_pool},
        {&kAveragePoolGradient, average_pool_gradient},
        {&kAttention, attention},
        {&kAttentionGradient, attention_gradient},
    };
    const auto found = functions.find(launch.op);
    if (found == functions.end()) fail(ErrorCode::kUnimplemented, "{} has no reference kernel", launch.op->name);
    return std::make_unique<ReferenceKernel>(launch, found->second);
  }
};

}  // namespace

int64_t offset_of(int64_t index, const Shape& shape, const Dims& strides) {
  int64_t offset = 0;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    offset += index % shape[axis] * strides[axis];
    index /= shape[axis];
  }
  return offset;
}

}  // namespace reference

std::unique_ptr<Backend> make_reference_backend() { return std::make_unique<reference::ReferenceBackend>(); }

}  // namespace traind
