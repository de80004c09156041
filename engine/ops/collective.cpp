#include "engine/ops/collective.h"

#include "base/error.h"

namespace traind {
namespace {

Types infer_sum(const Types& inputs, const std::any& /*attributes*/) {
  if (inputs[0].dtype != DType::kF32 || inputs[0].shape.rank() != 1) refuse("the input must be a vector in fp32");
  return {inputs[0]};
}

}  // namespace

const OpDef kBeginSum{.name = "begin_sum", .kind = OpKind::kCollective, .infer = infer_sum, .gradient = no_gradient};
const OpDef kFinishSum{.name = "finish_sum", .kind = OpKind::kCollective, .infer = infer_sum, .gradient = no_gradient};

Value begin_sum(Value bucket) { return apply(kBeginSum, {bucket}); }

Value finish_sum(Value pending) { return apply(kFinishSum, {pending}); }

}  // namespace traind
