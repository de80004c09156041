#include "embedded/attention.h"

#include "base/error.h"
#include "embedded/attention_bias_gradient.h"
#include "embedded/attention_gradient.h"
#include "embedded/attention_masks.h"
#include "embedded/attention_tiles.h"
#include "engine/backends/gpu/layers/families.h"
#include "engine/backends/gpu/layers/source.h"
#include "engine/ops/attention.h"
#include "engine/tensor/arithmetic.h"

namespace traind::gpu {
namespace {

// These constants must match kernels/attention_tiles.cuh.
constexpr int kThreads = 128;
constexpr int64_t kTeamSize = 8;
constexpr int64_t kTeams = kThreads / kTeamSize;
constexpr int64_t kChunk = 32;

constexpr int64_t kMostStreamed = 64;
constexpr int64_t kMostSums = 96;  // A thread's registers for results, unless one row needs more.
constexpr int64_t kLargestHead = 512;

enum Input { kQ, kK, kV, kY, kLogSums, kDy };

void define_sequence(Source& source, std::string_view name, const View& view) {
  const auto& [shape, strides, offset] = view.layout;
  const int vector = widest_vector(view.dtype, {offset, strides[0], strides[1], strides[2], shape[3]});
  const std::string layout = fmt::format("layout_of_{}", name);
  source.indices(layout, {{"tokens", shape[1]},
                          {"sample", strides[0]},
                          {"token", strides[1]},
                          {"head", strides[2]},
                          {"element", strides[3]}});
  source.type(name, fmt::format("Sequence<&Sizes::{}, {}>", layout, strides[3] == 1 ? vector : 1));
}

void define_result(Source& source, std::string_view name, const View& view) {
  const Dims& strides = view.layout.strides;
  source.indices(name, {{"sample", strides[0]}, {"token", strides[1]}, {"head", strides[2]}});
}

// A kernel whose blocks own the tokens of one input, stream those of another, and write `results` tensors. The first of
// those is the output that has the owned input's index.
class Pass {
 public:
  Pass(const Launch& launch, Input owned, Input streamed, int results) : source(launch), launch_(launch) {
    const Shape& shape = launch.inputs[owned].layout.shape;
    const int64_t head_size = shape[3];
    if (head_size > kLargestHead) {
      fail(ErrorCode::kUnimplemented, "on a GPU an attention head can have at most {} channels, not {}; use more heads",
           kLargestHead, head_size);
    }
    const int64_t row_sums = results * round_up(head_size, kChunk) / kTeamSize;
    const int64_t streamed_tokens = launch.inputs[streamed].layout.shape[1];
    // With one short tile to stream, more rows reuse nothing, and AMD's compiler unrolls them until they spill.
    const int64_t most_rows = streamed_tokens <= kTeamSize ? 2 : 4;
    const int64_t team_rows =
        ceil_div(even_block(shape[1], kTeams * std::clamp<int64_t>(kMostSums / row_sums, 1, most_rows)), kTeams);
    const int64_t head_blocks = ceil_div(shape[1], kTeams * team_rows);
    sample_blocks = shape[2] * head_blocks;
    streamed_tile = round_up(even_block(streamed_tokens, kMostStreamed), kTeamSize);

    int vector = 4;
    for (const auto& [buffer, dtype, layout] : std::span(launch.outputs).subspan(owned, results)) {
      const Dims strides = layout.strides_over(layout.shape);
      vector = widest_vector(dtype, {vector, head_size, layout.offset, strides[0], strides[1], strides[2]});
    }
    define_result(source, "result", launch.outputs[owned]);
    source.radix("heads", shape[2]).radix("head_blocks", head_blocks);
    source.number("kHeadSize", head_size).real("scale", launch.get<AttentionAttributes>().scale);
    source.index("owned_tokens", shape[1]).index("streamed_tokens", streamed_tokens);
    source.number("kStreamed", streamed_tile);
    source.number("kTeamRows", team_rows).number("kThreads", kThreads).number("kResultVector", vector);
    add_masks(source.code(embedded::attention_tiles), launch);
    define_sequence(source, "Queries", launch.inputs[kQ]);
    define_sequence(source, "Keys", launch.inputs[kK]);
    define_sequence(source, "Values", launch.inputs[kV]);
  }

  // What the gradients' kernels also read.
  void add_backward_inputs() {
    const Dims& strides = launch_.inputs[kLogSums].layout.strides;
    source.indices("log_sums", {{"sample", strides[0]}, {"head", strides[1]}, {"token", strides[2]}});
    define_sequence(source, "Outputs", launch_.inputs[kY]);
    define_sequence(source, "OutputGradients", launch_.inputs[kDy]);
  }

  Dispatch dispatch(std::string_view kernel, std::vector<Argument> arguments) {
    const int64_t blocks = launch_.outputs[0].layout.shape[0] * sample_blocks;
    return source.code(kernel).dispatch(blocks, kThreads, with_masks(launch_, std::move(arguments)));
  }

  Source source;
  int64_t sample_blocks;  // The blocks for each sample of the result.
  int64_t streamed_tile;

 private:
  const Launch& launch_;
};

Dispatch gradient_dispatch(const Launch& launch, bool owns_keys) {
  Pass pass = owns_keys ? Pass(launch, kK, kQ, 2) : Pass(launch, kQ, kK, 1);
  pass.source.flag("kOwnsKeys", owns_keys);
  pass.add_backward_inputs();
  define_result(pass.source, "dv", launch.outputs[kV]);
  return pass.dispatch(embedded::attention_gradient, {input(kQ), input(kK), input(kV), input(kY), input(kLogSums),
                                                      input(kDy), kWorkspace, output(owns_keys ? kK : kQ), output(kV)});
}

}  // namespace

void add_masks(Source& source, const Launch& launch) {
  const auto& attributes = launch.get<AttentionAttributes>();
  const std::optional<int> place = attention_bias_input(*launch.op, launch.inputs.size());
  const Shape& q = launch.inputs[kQ].layout.shape;
  const Shape scores{q[0], q[2], q[1], launch.inputs[kK].layout.shape[1]};
  const Dims bias = place ? launch.inputs[*place].layout.strides_over(scores) : Dims::filled(4, 0);
  const Dims seeds = attributes.dropout > 0 ? launch.inputs.back().layout.strides : Dims::filled(3, 0);
  source.indices("scores", {{"queries", scores[2]}, {"keys", scores[3]}});
  source.indices("bias", {{"sample", bias[0]}, {"head", bias[1]}, {"query", bias[2]}, {"key", bias[3]}});
  source.indices("seeds", {{"sample", seeds[0]}, {"head", seeds[1]}, {"query", seeds[2]}});
  source.real("masked_bias", kMaskedBias)
      .real("dropout", attributes.dropout)
      .real("kept", 1 / (1 - attributes.dropout));
  source.flag("kHasBias", place.has_value()).flag("kBiasHasQueries", bias[2] != 0);
  source.flag("kIsCausal", attributes.causal).flag("kDrops", attributes.dropout > 0).code(embedded::attention_masks);
}

// A kernel never follows the pointer to a tensor that its launch lacks.
std::vector<Argument> with_masks(const Launch& launch, std::vector<Argument> arguments) {
  const int last = static_cast<int>(launch.inputs.size()) - 1;
  arguments.push_back(input(attention_bias_input(*launch.op, launch.inputs.size()).value_or(last)));
  arguments.push_back(input(last));
  return arguments;
}

Recipe attention_recipe(const Launch& launch, const DeviceInfo& /*device*/) {
  Pass pass(launch, kQ, kK, 1);
  return {{pass.dispatch(embedded::attention, {input(kQ), input(kK), input(kV), output(0), output(1)})}};
}

Recipe attention_gradient_recipe(const Launch& launch, const DeviceInfo& /*device*/) {
  return {{gradient_dispatch(launch, false), gradient_dispatch(launch, true)},
          launch.inputs[kLogSums].layout.shape.count() * size_of(DType::kF32)};
}

Recipe attention_bias_gradient_recipe(const Launch& launch, const DeviceInfo& /*device*/) {
  const Shape& scores = launch.outputs[0].layout.shape;
  Pass pass(launch, kQ, kK, 1);
  pass.add_backward_inputs();
  const int64_t key_tiles = ceil_div(scores[3], pass.streamed_tile);
  pass.sample_blocks *= key_tiles;
  pass.source.radix("key_tiles", key_tiles).index("sharing_samples", launch.inputs[kQ].layout.shape[0] / scores[0]);
  return {{pass.dispatch(embedded::attention_bias_gradient,
                         {input(kQ), input(kK), input(kV), input(kY), input(kLogSums), input(kDy), output(0)})}};
}

}  // namespace traind::gpu
