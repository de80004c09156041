#include "engine/ops/pooling.h"

#include "base/error.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/reduction.h"
#include "engine/ops/view.h"

namespace traind {
namespace {

const Window& window_of(const std::any& attributes) { return std::any_cast<const Window&>(attributes); }

Types infer_pool(const Types& inputs, const std::any& attributes) {
  const Window& window = window_of(attributes);
  for (const WindowAxis& axis : window.axes) {
    if (2 * axis.padding > axis.kernel) refuse("the padding can be at most half of the kernel");
  }
  return {{common_float_type(inputs), window.shape(inputs[0].shape[0], &WindowAxis::output, inputs[0].shape.back())}};
}

Types infer_max_pool(const Types& inputs, const std::any& attributes) {
  const int64_t taps = window_of(attributes).taps();
  if (taps > kMostPoolTaps) refuse("a window can have at most {} taps, not {}", kMostPoolTaps, taps);
  const TensorType result = infer_pool(inputs, attributes).front();
  return {result, {DType::kU8, result.shape}};
}

Types infer_pool_gradient(const Types& inputs, const std::any& attributes) {
  const auto& [dtype, shape] = inputs[0];
  return {{dtype, window_of(attributes).shape(shape[0], &WindowAxis::input, shape.back())}};
}

Values max_pool_gradient(const Application& op, const Values& dy) {
  return {apply(kMaxPoolGradient, {dy[0], op.outputs[1]}, op.attributes)};
}

std::string describe_pool(const std::any& attributes) { return to_string(window_of(attributes)); }

}  // namespace

const OpDef kMaxPool{
    .name = "max_pool",
    .kind = OpKind::kKernel,
    .infer = infer_max_pool,
    .gradient = max_pool_gradient,
    .describe = describe_pool,
};

const OpDef kMaxPoolGradient{
    .name = "max_pool_gradient",
    .kind = OpKind::kKernel,
    .infer = infer_pool_gradient,
    .gradient = no_gradient,
    .describe = describe_pool,
};

const OpDef kAveragePool{
    .name = "average_pool",
    .kind = OpKind::kKernel,
    .infer = infer_pool,
    .gradient = [](const Application& op,
                   const Values& dy) { return Values{apply(kAveragePoolGradient, dy, op.attributes)}; },
    .describe = describe_pool,
};

const OpDef kAveragePoolGradient{
    .name = "average_pool_gradient",
    .kind = OpKind::kKernel,
    .infer = infer_pool_gradient,
    .gradient = no_gradient,
    .describe = describe_pool,
};

Value average_pool(Value x, const PoolOptions& options) {
  return apply(kAveragePool, {x}, Window::over(x.shape(), options.kernel, options.stride, options.padding, 1));
}

Value max_pool(Value x, const PoolOptions& options) {
  return apply(kMaxPool, {x}, Window::over(x.shape(), options.kernel, options.stride, options.padding, 1));
}

Value global_average_pool(Value x) {
  return reshape(mean(x, per_sample_and_channel(x.shape())), {x.shape()[0], x.shape().back()});
}

// Uses max pooling, as a reduction's gradient would need the input again. One axis at a time keeps taps in a byte.
Value global_max_pool(Value x) {
  const int axes = x.shape().rank() - 2;
  for (int axis = axes - 1; axis >= 0; --axis) {
    Dims kernel = Dims::filled(axes, 1);
    kernel[axis] = x.shape()[axis + 1];
    if (kernel[axis] > 1) x = max_pool(x, {.kernel = kernel});
  }
  return reshape(x, {x.shape()[0], x.shape().back()});
}

}  // namespace traind
