#include "embedded/attention.h"

#include "base/error.h"
#include "embedded/attention_gradient.h"
#include "embedded/attention_tiles.h"
#include "engine/backends/gpu/layers/families.h"
#include "engine/backends/gpu/layers/source.h"
#include "engine/tensor/arithmetic.h"

namespace traind::gpu {
namespace {

// As in kernels/attention_tiles.cuh.
constexpr int kThreads = 128;
constexpr int64_t kTeamSize = 8;
constexpr int64_t kTeams = kThreads / kTeamSize;
constexpr int64_t kChunk = 32;

constexpr int64_t kMostStreamed = 64;
constexpr int64_t kMostSums = 96;  // A thread's registers for results, unless one row needs more.
constexpr int64_t kLargestHead = 512;

enum Input { kQ, kK, kV, kY, kLogSums, kDy };

std::string sequence_of(const View& view) {
  const auto& [shape, strides, offset] = view.layout;
  const int vector = widest_vector(view.dtype, {offset, strides[0], strides[1], strides[2], shape[3]});
  return fmt::format("Sequence<{}, {}, {}, {}, {}, {}>", shape[1], strides[0], strides[1], strides[2], strides[3],
                     strides[3] == 1 ? vector : 1);
}

// A kernel whose blocks own the tokens of one input, stream those of another, and write `results` tensors.
class Pass {
 public:
  Pass(const Launch& launch, Input owned, Input streamed, int results) : source(launch) {
    const Shape& shape = launch.inputs[owned].layout.shape;
    const int64_t head_size = shape[3];
    if (head_size > kLargestHead) {
      fail(ErrorCode::kUnimplemented, "on a GPU an attention head can have at most {} channels, not {}; use more heads",
           kLargestHead, head_size);
    }
    const int64_t row_sums = results * round_up(head_size, kChunk) / kTeamSize;
    const int64_t team_rows =
        ceil_div(even_block(shape[1], kTeams * std::clamp<int64_t>(kMostSums / row_sums, 1, 4)), kTeams);
    blocks_ = shape[0] * shape[2] * ceil_div(shape[1], kTeams * team_rows);

    int vector = 4;
    for (const View& view : launch.outputs) vector = widest_vector(view.dtype, {vector, head_size, view.layout.offset});
    const int64_t streamed_tokens = launch.inputs[streamed].layout.shape[1];
    source.index("kHeads", shape[2]).number("kHeadSize", head_size).real("kScale", launch.get<double>());
    source.index("kOwnedTokens", shape[1]).index("kStreamedTokens", streamed_tokens);
    source.number("kStreamed", round_up(even_block(streamed_tokens, kMostStreamed), kTeamSize));
    source.number("kTeamRows", team_rows).number("kThreads", kThreads).number("kResultVector", vector);
    source.code(embedded::attention_tiles).type("Queries", sequence_of(launch.inputs[kQ]));
    source.type("Keys", sequence_of(launch.inputs[kK])).type("Values", sequence_of(launch.inputs[kV]));
  }

  Dispatch dispatch(std::string_view kernel, std::vector<Argument> arguments) {
    return source.code(kernel).dispatch(blocks_, kThreads, std::move(arguments));
  }

  Source source;

 private:
  int64_t blocks_;
};

Dispatch gradient_dispatch(const Launch& launch, bool owns_keys) {
  Pass pass = owns_keys ? Pass(launch, kK, kQ, 2) : Pass(launch, kQ, kK, 1);
  const Dims& strides = launch.inputs[kLogSums].layout.strides;
  pass.source.flag("kOwnsKeys", owns_keys).index("kLogSumsSampleStride", strides[0]);
  pass.source.index("kLogSumsHeadStride", strides[1]).index("kLogSumsTokenStride", strides[2]);
  pass.source.type("Outputs", sequence_of(launch.inputs[kY])).type("OutputGradients", sequence_of(launch.inputs[kDy]));
  return pass.dispatch(embedded::attention_gradient, {input(kQ), input(kK), input(kV), input(kY), input(kLogSums),
                                                      input(kDy), kWorkspace, output(owns_keys ? kK : kQ), output(kV)});
}

}  // namespace

Recipe attention_recipe(const Launch& launch, const DeviceInfo& /*device*/) {
  Pass pass(launch, kQ, kK, 1);
  return {{pass.dispatch(embedded::attention, {input(kQ), input(kK), input(kV), output(0), output(1)})}};
}

Recipe attention_gradient_recipe(const Launch& launch, const DeviceInfo& /*device*/) {
  return {{gradient_dispatch(launch, false), gradient_dispatch(launch, true)},
          launch.inputs[kLogSums].layout.shape.count() * size_of(DType::kF32)};
}

}  // namespace traind::gpu
