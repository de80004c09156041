#include "embedded/attention.h"

#include "base/error.h"
#include "embedded/attention_gradient.h"
#include "embedded/attention_tiles.h"
#include "engine/backends/gpu/layers/families.h"
#include "engine/backends/gpu/layers/source.h"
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
  Pass(const Launch& launch, Input owned, Input streamed, int results) : source(launch) {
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
    blocks_ = shape[0] * shape[2] * head_blocks;

    int vector = 4;
    for (const auto& [buffer, dtype, layout] : std::span(launch.outputs).subspan(owned, results)) {
      const Dims strides = layout.strides_over(layout.shape);
      vector = widest_vector(dtype, {vector, head_size, layout.offset, strides[0], strides[1], strides[2]});
    }
    define_result(source, "result", launch.outputs[owned]);
    source.radix("heads", shape[2]).radix("head_blocks", head_blocks);
    source.number("kHeadSize", head_size).real("scale", launch.get<double>());
    source.index("owned_tokens", shape[1]).index("streamed_tokens", streamed_tokens);
    source.number("kStreamed", round_up(even_block(streamed_tokens, kMostStreamed), kTeamSize));
    source.number("kTeamRows", team_rows).number("kThreads", kThreads).number("kResultVector", vector);
    source.code(embedded::attention_tiles);
    define_sequence(source, "Queries", launch.inputs[kQ]);
    define_sequence(source, "Keys", launch.inputs[kK]);
    define_sequence(source, "Values", launch.inputs[kV]);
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
  pass.source.flag("kOwnsKeys", owns_keys);
  pass.source.indices("log_sums", {{"sample", strides[0]}, {"head", strides[1]}, {"token", strides[2]}});
  define_result(pass.source, "dv", launch.outputs[kV]);
  define_sequence(pass.source, "Outputs", launch.inputs[kY]);
  define_sequence(pass.source, "OutputGradients", launch.inputs[kDy]);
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
