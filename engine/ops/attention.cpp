#include "engine/ops/attention.h"

#include <cmath>

#include "base/error.h"
#include "engine/ops/elementwise.h"

namespace traind {
namespace {

Types infer_attention(const Types& inputs, const std::any& /*attributes*/) {
  const Shape& q = inputs[0].shape;
  const Shape& k = inputs[1].shape;
  if (q.rank() != 4 || k.rank() != 4 || k != Shape{q[0], k[1], q[2], q[3]} || inputs[2].shape != k) {
    refuse("the inputs must be [batch,tokens,heads,head size], and only the queries may differ, in their tokens");
  }
  const DType dtype = common_float_type(inputs);
  return {{dtype, q}, {dtype, {q[0], q[2], q[1]}}};
}

Values attention_gradient(const Application& op, const Values& dy) {
  const Values& x = op.inputs;
  return dy[0].graph().add(kAttentionGradient, {x[0], x[1], x[2], op.outputs[0], op.outputs[1], dy[0]}, op.attributes);
}

// Each product is as large as q k^T.
template <int Products>
double attention_flops(const Types& inputs, const std::any& /*attributes*/) {
  return 2.0 * Products * static_cast<double>(inputs[0].shape.count()) * static_cast<double>(inputs[1].shape[1]);
}

std::string describe_attention(const std::any& attributes) {
  return fmt::format("scale {}", std::any_cast<double>(attributes));
}

}  // namespace

const OpDef kAttention{
    .name = "attention",
    .kind = OpKind::kKernel,
    .infer = infer_attention,
    .gradient = attention_gradient,
    .reads_strided = true,
    .fp32_output = 1,
    .flops = attention_flops<2>,
    .describe = describe_attention,
};

const OpDef kAttentionGradient{
    .name = "attention_gradient",
    .kind = OpKind::kKernel,
    .infer = [](const Types& inputs, const std::any&) { return Types(inputs.begin(), inputs.begin() + 3); },
    .gradient = no_gradient,
    .reads_strided = true,
    .writes_strided = true,
    .flops = attention_flops<5>,
    .describe = describe_attention,
};

Value attention(Value queries, Value keys, Value values) {
  const int64_t head_size = queries.shape().rank() > 0 ? queries.shape().back() : 1;
  return apply(kAttention, {queries, keys, values}, 1 / std::sqrt(static_cast<double>(head_size)));
}

}  // namespace traind
