#include "engine/ops/matmul.h"

#include "base/error.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/view.h"

namespace traind {
namespace {

Types infer_matmul(const Types& inputs, const std::any& /*attributes*/) {
  const Shape& a = inputs[0].shape;
  const Shape& b = inputs[1].shape;
  if (a.rank() != 2 || b.rank() != 2 || a[1] != b[0]) refuse("the inputs must be [rows,depth] and [depth,columns]");
  return {{common_float_type(inputs), {a[0], b[1]}}};
}

Values matmul_gradient(const Application& op, const Values& dy) {
  const Value a = op.inputs[0];
  const Value b = op.inputs[1];
  // Where b is a transposed weight, this order gives the weight's gradient in the weight's own layout.
  const bool b_is_view = b.graph().base(b.id()) != b.id();
  const Value db = b_is_view ? transpose(matmul(transpose(dy[0]), a)) : matmul(transpose(a), dy[0]);
  // The gradient of `a` comes last, so that a saved activation can be freed before its gradient is allocated.
  return {matmul(dy[0], transpose(b)), db};
}

double matmul_flops(const Types& inputs, const std::any& /*attributes*/) {
  return 2.0 * static_cast<double>(inputs[0].shape.count()) * static_cast<double>(inputs[1].shape[1]);
}

}  // namespace

const OpDef kMatmul{
    .name = "matmul",
    .kind = OpKind::kKernel,
    .infer = infer_matmul,
    .gradient = matmul_gradient,
    .reads_strided = true,
    .flops = matmul_flops,
};

Value matmul(Value a, Value b) { return apply(kMatmul, {a, b}); }

}  // namespace traind
