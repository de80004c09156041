#include "engine/backends/reference/backend.h"

#include <map>

#include "base/error.h"
#include "engine/backends/reference/kernels.h"
#include "engine/ops/attention.h"
#include "engine/ops/convolution.h"
#include "engine/ops/gather.h"
#include "engine/ops/matmul.h"
#include "engine/ops/pooling.h"
#include "engine/runtime/host_backend.h"
#include "engine/tensor/elements.h"

namespace traind {
namespace reference {
namespace {

using Function = void (*)(const Launch& launch, const Arrays& inputs, Arrays& outputs);

Function function_of(const Launch& launch) {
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
      {&kAttentionBiasGradient, attention_gradient},
      {&kGather, gather},
      {&kGatherGradient, gather_gradient},
  };
  const auto found = functions.find(launch.op);
  if (found == functions.end()) fail(ErrorCode::kUnimplemented, "{} has no reference kernel", launch.op->name);
  return found->second;
}

// From the view's start to its element `index`, counted densely.
int64_t bytes_to(const View& view, int64_t index) {
  return offset_of(index, view.layout.shape, view.layout.strides) * size_of(view.dtype);
}

// Unlike real kernels, this one allocates: being obviously right is its only job.
class ReferenceKernel final : public Kernel {
 public:
  explicit ReferenceKernel(Launch launch) : launch_(std::move(launch)), function_(function_of(launch_)) {}

  void run(const Addresses& addresses) override {
    Arrays inputs;
    for (size_t n = 0; const View& view : launch_.inputs) inputs.push_back(load(view, addresses.inputs[n++]));
    Arrays outputs = zeros_like(launch_.outputs);
    function_(launch_, inputs, outputs);
    for (size_t n = 0; n < outputs.size(); ++n) {
      const View& view = launch_.outputs[n];
      for (int64_t i = 0; const double value : outputs[n])
        store_element(view.dtype, value, addresses.outputs[n] + bytes_to(view, i++));
    }
  }

 private:
  Launch launch_;
  Function function_;
};

class ReferenceBackend final : public HostBackend {
 public:
  int64_t workspace_bytes(const Launch& /*launch*/) const override { return 0; }

  std::unique_ptr<Kernel> compile(const Launch& launch) override { return std::make_unique<ReferenceKernel>(launch); }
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

Array load(const View& view, const std::byte* start) {
  Array values(view.layout.shape.count());
  for (int64_t i = 0; double& value : values) value = load_element(view.dtype, start + bytes_to(view, i++));
  return values;
}

Arrays compute(const Launch& launch, const Arrays& inputs) {
  Arrays outputs = zeros_like(launch.outputs);
  function_of(launch)(launch, inputs, outputs);
  return outputs;
}

Arrays zeros_like(const std::vector<View>& views) {
  Arrays arrays;
  for (const View& view : views) arrays.emplace_back(view.layout.shape.count());
  return arrays;
}

}  // namespace reference

std::unique_ptr<Backend> make_reference_backend() { return std::make_unique<reference::ReferenceBackend>(); }

}  // namespace traind
