#include "engine/nn/lora.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "engine/nn/weight_uses.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/matmul.h"
#include "engine/ops/view.h"

namespace traind {
namespace {

bool is_adapted(const Network& network, const std::string& weight) {
  if (network.mode == Mode::kEvaluation) return network.state.find(left_factor_name(weight)) != nullptr;
  const StateSpec* spec = network.state.find(weight);
  return spec != nullptr && spec->role == StateRole::kParameter && network.freezing.adapts(weight);
}

Value declare_factor(Network& network, const StateSpec& spec) {
  const StateSpec* average = network.mode == Mode::kEvaluation ? network.state.find(average_name(spec.name)) : nullptr;
  const Value value = network.state.declare(network.graph, average != nullptr ? *average : spec);
  network.parameters.push_back({spec, value, network.layers - 1});
  return value;
}

// As in PEFT, the factor that meets the input starts as a linear layer's weight does, and the other at zero. That is A
// if the weight has a row for each output, and B if it has one for each input, as GPT-2's have.
Adapter adapter_of(Network& network, const std::string& name, bool has_output_rows) {
  if (const auto known = network.adapters.find(name); known != network.adapters.end()) return known->second;
  if (!network.freezing.lora) fail(ErrorCode::kInternal, "{} has LoRA's factors, and the pass has no Lora", name);
  const int64_t rank = network.freezing.lora->rank;
  const StateSpec& weight = *network.state.find(name);
  StateSpec left{left_factor_name(name), {weight.shape[0], rank}, StateRole::kAdapter};
  StateSpec right = weight.companion(right_factor_name(name), StateRole::kAdapter);
  right.shape[0] = rank;
  const int64_t fan_in = has_output_rows ? right.shape.count() / rank : left.shape[0];
  (has_output_rows ? right : left).initializer = {Initializer::kUniform, 1 / std::sqrt(fan_in)};
  return network.adapters[name] = {declare_factor(network, left), declare_factor(network, right)};
}

Value part_of(Value matrix, int axis, int64_t begin, int64_t length) {
  return length == matrix.shape()[axis] ? matrix : slice(matrix, axis, begin, length);
}

// The scale is applied where the values are fewest.
Value scaled(const Network& network, Value low_rank) {
  const double scale = network.freezing.lora.value().scale;
  return scale == 1 ? low_rank : low_rank * scale;
}

Value as_matrix(Value x, int64_t rows) { return reshape(x, {rows, x.shape().count() / rows}); }

}  // namespace

Value adapted_matmul(Network& network, Value rows, Value matrix) {
  const std::optional<WeightBlock> block = block_viewed_by(matrix);
  if (!block || !is_adapted(network, block->weight)) return matmul(rows, matrix);
  const Adapter adapter = adapter_of(network, block->weight, block->is_transposed);
  const Value left = part_of(adapter.left, 0, block->first_row, block->rows);
  const Value right = part_of(as_matrix(adapter.right, left.shape()[1]), 1, block->first_column, block->columns);
  const Value down = block->is_transposed ? transpose(right) : left;
  const Value up = block->is_transposed ? transpose(left) : right;
  const Value low_rank = scaled(network, matmul(rows, down));
  const Value frozen = matmul(rows, matrix);
  return frozen + matmul(low_rank, up);
}

Value adapted_conv(Network& network, Value x, Value filter, const ConvOptions& options) {
  const std::optional<std::string> weight = options.groups == 1 ? tensor_viewed_by(filter) : std::nullopt;
  if (!weight || !is_adapted(network, *weight)) return conv(x, filter, options);
  const Adapter adapter = adapter_of(network, *weight, true);
  const Value low_rank = scaled(network, conv(x, adapter.right, options));
  const Value frozen = conv(x, filter, options);
  const int64_t pixels = frozen.shape().count() / frozen.shape().back();
  return frozen + reshape(matmul(as_matrix(low_rank, pixels), transpose(adapter.left)), frozen.shape());
}

void check_adapters(const Network& network) {
  if (!network.freezing.lora) return;
  for (const WeightUse& use : weight_uses(network.graph)) {
    const bool has_factors = network.adapters.contains(use.weight);
    if (use.kind != WeightUse::kOther && !has_factors && is_adapted(network, use.weight)) {
      fail(ErrorCode::kInternal, "the layer of {} was built without its factors", use.weight);
    }
    if (use.kind != WeightUse::kOther || !has_factors) continue;
    refuse(
        "model.lora.targets: {} is not only a layer's weight, as when it is tied to an embedding, so it cannot be "
        "adapted; leave it out, or name it in model.freeze",
        use.weight);
  }
}

void merge_factors(std::span<float> weight, std::span<const float> left, std::span<const float> right,
                   const Lora& lora) {
  const size_t rank = lora.rank;
  const size_t columns = right.size() / rank;
  std::vector<double> sums(columns);
  for (size_t row = 0; row < left.size() / rank; ++row) {
    const std::span target = weight.subspan(row * columns, columns);
    std::ranges::copy(target, sums.begin());
    for (size_t inner = 0; inner < rank; ++inner) {
      const double factor = lora.scale * left[row * rank + inner];
      for (size_t column = 0; column < columns; ++column) sums[column] += factor * right[inner * columns + column];
    }
    std::ranges::transform(sums, target.begin(), [](double sum) { return static_cast<float>(sum); });
  }
}

}  // namespace traind
