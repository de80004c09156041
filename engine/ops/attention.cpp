#include "engine/ops/attention.h"

#include <cmath>
#include <utility>

#include "base/error.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/view.h"

namespace traind {
namespace {

Types infer_attention(const Types& inputs, const std::any& /*attributes*/) {
  const Shape& q = inputs[0].shape;
  const Shape& k = inputs[1].shape;
  if (q.rank() != 4 || k.rank() != 4 || k != Shape{q[0], k[1], q[2], q[3]} || inputs[2].shape != k) {
    refuse("the inputs must be [batch,tokens,heads,head size], and only the queries may differ, in their tokens");
  }
  if (inputs.size() > 3 && !broadcasts_to(inputs[3].shape, {q[0], q[2], q[1], k[1]})) {
    refuse("the bias must broadcast to [batch,heads,queries,keys]");
  }
  const DType dtype = common_float_type(inputs);
  return {{dtype, q}, {dtype, {q[0], q[2], q[1]}}};
}

Types infer_bias_gradient(const Types& inputs, const std::any& /*attributes*/) {
  const auto& [dtype, q] = inputs[0];
  return {{dtype, {inputs[6].shape[0], q[2], q[1], inputs[1].shape[1]}}};
}

Values attention_gradient(const Application& op, const Values& dy) {
  const Values& x = op.inputs;
  Values inputs{x[0], x[1], x[2], op.outputs[0], op.outputs[1], dy[0]};
  inputs.insert(inputs.end(), x.begin() + 3, x.end());
  Values gradients = dy[0].graph().add(kAttentionGradient, inputs, op.attributes);
  if (x.size() > 3) gradients.push_back(apply(kAttentionBiasGradient, inputs, op.attributes));
  return gradients;
}

// Each product is as large as q k^T.
template <int Products>
double attention_flops(const Types& inputs, const std::any& /*attributes*/) {
  return 2.0 * Products * static_cast<double>(inputs[0].shape.count()) * static_cast<double>(inputs[1].shape[1]);
}

std::string describe_attention(const std::any& attributes) {
  const auto [scale, causal, dropout] = std::any_cast<AttentionAttributes>(attributes);
  return fmt::format("scale {}{}{}", scale, causal ? ", causal" : "",
                     dropout > 0 ? fmt::format(", dropout {}", dropout) : "");
}

Value dropout_seeds(Value sample_keys, const Shape& queries) {
  const Value rows = iota(sample_keys.graph(), queries[2] * queries[1], sample_keys.dtype());
  return random_uniform(reshape(sample_keys, {queries[0], 1, 1}), reshape(rows, {queries[2], queries[1]}));
}

constexpr uint32_t kLogSumsBiasAndSeeds = 1 << 4 | 1 << 6 | 1 << 7;

}  // namespace

const OpDef kAttention{
    .name = "attention",
    .kind = OpKind::kKernel,
    .infer = infer_attention,
    .gradient = attention_gradient,
    .reads_strided = true,
    .fp32_output = 1,
    .fp32_inputs = 1 << 3 | 1 << 4,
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
    .fp32_inputs = kLogSumsBiasAndSeeds,
    .flops = attention_flops<5>,
    .describe = describe_attention,
};

const OpDef kAttentionBiasGradient{
    .name = "attention_bias_gradient",
    .kind = OpKind::kKernel,
    .infer = infer_bias_gradient,
    .gradient = no_gradient,
    .reads_strided = true,
    .fp32_output = 0,
    .fp32_inputs = kLogSumsBiasAndSeeds,
    .flops = attention_flops<2>,
    .describe = describe_attention,
};

Value attention(Value queries, Value keys, Value values, const AttentionOptions& options) {
  const int64_t head_size = queries.shape().rank() > 0 ? queries.shape().back() : 1;
  double scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(head_size)));
  if (!(scale > 0)) queries = queries * std::exchange(scale, 1);
  Values inputs{queries, keys, values};
  if (options.bias) {
    Shape shape = Shape::filled(std::max(4 - options.bias.shape().rank(), 0), 1);
    for (const int64_t extent : options.bias.shape()) shape.push_back(extent);
    inputs.push_back(reshape(options.bias, shape));
  }
  if (std::isnan(options.dropout) || options.dropout < 0 || options.dropout >= 1) {
    refuse("dropout must be in [0, 1), not {}", options.dropout);
  }
  if (options.dropout > 0) {
    if (!options.bias) inputs.push_back(broadcast(constant_like(queries, 0), {1, 1, 1, 1}));
    inputs.push_back(dropout_seeds(options.sample_keys, queries.shape()));
  }
  return apply(kAttention, inputs, AttentionAttributes{scale, options.causal, options.dropout});
}

}  // namespace traind
