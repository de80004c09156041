#include "engine/ops/stop_gradient.h"

#include "engine/ops/elementwise.h"

namespace traind {
namespace {

constexpr OpDef kStopGradient{
    .name = "stop_gradient",
    .kind = OpKind::kElementwise,
    .infer = [](const Types& inputs, const std::any& /*attributes*/) { return inputs; },
};

}  // namespace

Value stop_gradient(Value x) {
  return apply(kStopGradient, {x}, Elementwise{.scalar = ScalarOp::kCopy, .result = x.type()});
}

}  // namespace traind
