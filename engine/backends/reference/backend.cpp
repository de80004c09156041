#include "engine/backends/reference/backend.h"

#include <map>

#include "base/error.h"
#include "engine/backends/reference/kernels.h"
#include "engine/ops/convolution.h"
#include "engine/ops/matmul.h"
#include "engine/ops/pooling.h"
#include "engine/runtime/host_backend.h"

namespace traind {
namespace reference {
namespace {

using Function = void (*)(const Launch& launch, const Arrays& inputs, Arrays& outputs);

// Calls visit(dense index, the element in its own type) for all of the view.
template <typename Visit>
void for_each_element(const View& view, std::byte* address, Visit visit) {
  const auto walk = [&](auto* elements) {
    const int64_t count = view.layout.shape.count();
    for (int64_t i = 0; i < count; ++i) visit(i, elements[offset_of(i, view.layout.shape, view.layout.strides)]);
  };
  switch (view.dtype) {
    case DType::kF32: return walk(reinterpret_cast<float*>(address));
    case DType::kF64: return walk(reinterpret_cast<double*>(address));
    case DType::kI32: return walk(reinterpret_cast<int32_t*>(address));
    case DType::kU8: return walk(reinterpret_cast<uint8_t*>(address));
  }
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
      for_each_element(launch_.inputs[n], addresses.inputs[n], [&](int64_t i, auto value) { inputs[n][i] = value; });
    }
    function_(launch_, inputs, outputs);
    for (size_t n = 0; n < outputs.size(); ++n) {
      for_each_element(launch_.outputs[n], addresses.outputs[n], [&](int64_t i, auto& to) { to = outputs[n][i]; });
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
