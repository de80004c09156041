// The host side of kernels/attention_mma.cuh and kernels/attention_mma_gradient.cuh.

#include "embedded/attention_mma.h"

#include "embedded/attention_mma_gradient.h"
#include "embedded/attention_mma_tiles.h"
#include "engine/backends/gpu/layers/families.h"
#include "engine/ops/attention.h"
#include "engine/ops/view.h"
#include "engine/tensor/arithmetic.h"

namespace traind::gpu {
namespace {

constexpr int64_t kTile = 16;
constexpr int64_t kWarps = 4;
constexpr int64_t kLargestHead = 128;       // A warp's sums for a wider one do not fit in its registers.
constexpr int64_t kSharedBytes = 48 << 10;  // The most that a block can declare on NVIDIA's GPUs.

enum Input { kQ, kK, kV, kY, kLogSums, kDy };

// Whether the view is log_sums, or each of its heads is whole, aligned runs of 16 bytes.
bool is_vectorized(const View& view) {
  const auto& [shape, all_strides, offset] = view.layout;
  if (view.dtype == DType::kF32) return true;
  const Dims strides = view.layout.strides_over(shape);
  return strides[3] == 1 && widest_vector(view.dtype, {offset, strides[0], strides[1], strides[2], shape[3]}) == 8;
}

bool is_supported(const Launch& launch) {
  return launch.inputs[kQ].layout.shape[3] <= kLargestHead && std::ranges::all_of(launch.inputs, is_vectorized) &&
         std::ranges::all_of(launch.outputs, is_vectorized);
}

struct Extents {
  explicit Extents(const Launch& launch)
      : query_tiles(ceil_div(launch.inputs[kQ].layout.shape[1], kTile)),
        key_tiles(ceil_div(launch.inputs[kK].layout.shape[1], kTile)),
        head(round_up(launch.inputs[kQ].layout.shape[3], kTile)) {}

  int64_t query_tiles;
  int64_t key_tiles;
  int64_t head;  // The head size, padded.
};

// A block's shape. See kernels/attention_mma_tiles.cuh.
struct Block {
  int64_t warps;
  int64_t warp_tiles;
  int64_t streamed;
  bool may_swizzle;
  int64_t resident_warps;  // On one of NVIDIA's multiprocessors: 8 leave a thread 255 registers, and 12 leave it 168.

  int64_t count_for(int64_t tiles) const { return ceil_div(tiles, warps * warp_tiles); }
};

// The layout's axes begin with samples, tokens and heads.
void define_layout(Source& source, std::string_view name, const Layout& layout) {
  const auto& [shape, strides, offset] = layout;
  source.indices(name, {{"tokens", shape[1]}, {"sample", strides[0]}, {"token", strides[1]}, {"head", strides[2]}});
}

Source tiles_source(const Launch& launch, MatrixFamily family, const Block& block, int64_t head_blocks) {
  const Shape& queries = launch.inputs[kQ].layout.shape;
  Source source(launch);
  source.radix("heads", queries[2])
      .radix("head_blocks", head_blocks)
      .real("scale", launch.get<AttentionAttributes>().scale);
  source.number("kHeadSize", queries[3]).number("kWarps", block.warps).number("kWarpTiles", block.warp_tiles);
  source.number("kStreamed", block.streamed).number("kResidentBlocks", block.resident_warps / block.warps);
  source.flag("kMaySwizzle", block.may_swizzle);
  define_layout(source, "q", launch.inputs[kQ].layout);
  define_layout(source, "k", launch.inputs[kK].layout);
  define_layout(source, "v", launch.inputs[kV].layout);
  add_masks(source, launch);
  return add_mma(source, family, launch.inputs[kQ].dtype).code(embedded::attention_mma_tiles);
}

// Of the tiles along a head, those that the gradient's warps keep in registers. More would spill, or come close to it.
int64_t held_tiles(int64_t head_tiles, MatrixFamily family) {
  if (family == MatrixFamily::kCdna) return head_tiles;
  if (head_tiles <= 4) return head_tiles == 4 ? 2 : head_tiles;
  return family == MatrixFamily::kNvidia && head_tiles <= 6 ? head_tiles : 0;
}

// A bias and dropout take registers of their own.
bool has_bias(const Launch& launch) { return attention_bias_input(*launch.op, launch.inputs.size()).has_value(); }

int64_t heads_in_batch(const Launch& launch) {
  const Shape& queries = launch.inputs[kQ].layout.shape;
  return queries[0] * queries[2];
}

}  // namespace

std::optional<Recipe> attention_mma_recipe(const Launch& launch, const DeviceInfo& device, MatrixFamily family) {
  if (!is_supported(launch)) return std::nullopt;
  const Extents extents(launch);
  // Two tiles of queries halve a warp's reads of shared memory. RDNA's operands are too large for that.
  const bool is_narrow = extents.head <= 64;
  const bool has_room = is_narrow && family != MatrixFamily::kRdna && !has_bias(launch);
  const int64_t warp_tiles = has_room && extents.query_tiles > kWarps ? 2 : 1;
  // On AMD's GPUs a stage passes through registers, and CDNA runs two blocks at once only within 32 KiB each.
  const int64_t streamed = (is_narrow ? 32 : 16) * (family == MatrixFamily::kNvidia ? 2 : 1);
  const Block block{kWarps, warp_tiles, streamed, /*may_swizzle=*/true,
                    warp_tiles * extents.head <= 64 && !has_bias(launch) ? 12 : 8};

  const int64_t head_blocks = block.count_for(extents.query_tiles);
  Source source = tiles_source(launch, family, block, head_blocks);
  define_layout(source, "y", launch.outputs[0].layout);
  source.number("kLastTiles", (extents.key_tiles - 1) % (streamed / kTile) + 1).code(embedded::attention_mma);
  return Recipe{{source.dispatch(heads_in_batch(launch) * head_blocks, static_cast<int>(kWarps * device.lanes),
                                 with_masks(launch, {input(kQ), input(kK), input(kV), output(0), output(1)}))}};
}

std::optional<Recipe> attention_gradient_mma_recipe(const Launch& launch, const DeviceInfo& device,
                                                    MatrixFamily family) {
  if (!is_supported(launch)) return std::nullopt;
  const Extents extents(launch);
  const int64_t streamed = extents.head <= (family == MatrixFamily::kCdna ? 32 : 64) ? 32 : 16;
  // In shared memory, a token has a padded row of each of two tiles, and two statistics.
  const int64_t shared_tokens =
      kSharedBytes / (2 * (extents.head + 8) * size_of(DType::kF16) + 2 * size_of(DType::kF32));
  const int64_t warps = std::min((shared_tokens - 2 * streamed) / kTile, kWarps);
  const Block block{warps, 1, streamed, /*may_swizzle=*/false, extents.head <= 64 && !has_bias(launch) ? 12 : 8};

  const int64_t key_blocks = block.count_for(extents.key_tiles);
  const int64_t head_blocks = key_blocks + block.count_for(extents.query_tiles);
  Source source = tiles_source(launch, family, block, head_blocks);
  const auto& [shape, strides, offset] = launch.inputs[kLogSums].layout;
  define_layout(source, "log_sums", {permuted(shape, {0, 2, 1}), permuted(strides, {0, 2, 1})});
  define_layout(source, "y", launch.inputs[kY].layout);
  define_layout(source, "dy", launch.inputs[kDy].layout);
  define_layout(source, "dq", launch.outputs[kQ].layout);
  define_layout(source, "dk", launch.outputs[kK].layout);
  define_layout(source, "dv", launch.outputs[kV].layout);
  source.index("key_blocks", key_blocks).number("kHeldTiles", held_tiles(extents.head / kTile, family));
  source.flag("kPrefetches", family != MatrixFamily::kRdna || extents.head <= 96)
      .code(embedded::attention_mma_gradient);
  return Recipe{{source.dispatch(heads_in_batch(launch) * head_blocks, static_cast<int>(warps * device.lanes),
                                 with_masks(launch, {input(kQ), input(kK), input(kV), input(kY), input(kLogSums),
                                                     input(kDy), output(kQ), output(kK), output(kV)}))}};
}

}  // namespace traind::gpu
