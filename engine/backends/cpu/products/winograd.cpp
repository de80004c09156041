// Winograd's convolution, in all three passes. A thread holds a block of the channels' weights, or of their gradient,
// in the transformed domain. It takes its share of the tiles past them a batch at a time, with one matrix product for
// each point, so no activation is ever transformed whole.

#include "engine/backends/cpu/products/convolutions.h"
#include "engine/backends/cpu/products/regions.h"
#include "engine/backends/cpu/products/sharing.h"
#include "engine/backends/cpu/products/winograd_strips.h"

namespace traind::cpu {
namespace {

constexpr int64_t kWidestBlock = 256;
constexpr int64_t kPlaneFloats = 96 << 10;  // Of a batch of tiles: most of L2.
constexpr int64_t kFewestTiles = 48;        // In a batch. Fewer would wait for the weights.
constexpr int64_t kTilesForWeights = 256;   // A share with fewer spends too long transforming weights.
constexpr int64_t kCopiedFloats = 1 << 18;  // For each thread, in the gradients that shares add to.

// The result's transform magnifies the rounding errors of a sum, so the forward pass keeps its sums short.
constexpr int64_t kLongestForwardSum = 64;
constexpr int64_t kLongestBackwardSum = 128;

// The weights that a thread holds in the transformed domain: 20 MiB for all, but 2 to 10 MiB each.
int64_t weight_floats() { return std::clamp<int64_t>((5 << 20) / thread_count(), 1 << 19, 5 << 19); }

Triple along(const Window& window, int64_t WindowAxis::* field) {
  return {window.axes[0].*field, window.axes[1].*field, window.axes[2].*field};
}

// How a pass is cut. The input's gradient is a convolution too, of dy with the mirrored weights, so every pass has a
// source whose tiles overlap, and a target whose tiles do not.
struct Plan {
  Plan(const Launch& launch, WinogradTile tile)
      : conv(launch.get<Convolution>()),
        backward(launch.op == &kConvInputGradient),
        makes_weights(launch.op == &kConvWeightGradient),
        taps(along(conv.window, &WindowAxis::kernel)),
        source_extent(along(conv.window, backward ? &WindowAxis::output : &WindowAxis::input)),
        target_extent(along(conv.window, backward ? &WindowAxis::input : &WindowAxis::output)),
        padding(along(conv.window, &WindowAxis::padding)),
        tiling{.size = {tile.depth, tile.side, tile.side}} {
    for (int axis = 0; axis < 3; ++axis) {
      if (backward) padding[axis] = taps[axis] - 1 - padding[axis];
      tiling.count[axis] = ceil_div(target_extent[axis], tiling.size[axis]);
      points *= tiling.size[axis] + taps[axis] - 1;
    }
    tiles = conv.batch * tiling.per_sample();

    sources = Blocks::up_to(kWidestBlock, backward ? conv.out_channels : conv.in_channels, kLineFloats);
    targets = Blocks::up_to(kWidestBlock, backward ? conv.in_channels : conv.out_channels, kLineFloats);
    while (points * sources.largest() * targets.largest() > weight_floats()) {
      ++(sources.largest() >= targets.largest() ? sources : targets).count;
    }
    const int64_t work = points * tiles * sources.extent * targets.extent;
    if (makes_weights) {
      const int64_t copies = 1 + thread_count() * kCopiedFloats / conv.weight_shape().count();
      sharing = Sharing::of(work, std::min(tiles / kTilesForWeights, copies), sources.units() * targets.units());
      cut_for_groups(targets, sources, sharing.groups);
    } else {
      sharing = Sharing::of(work, tiles / kTilesForWeights, targets.units());
      targets = targets.for_groups(sharing.groups);
    }
  }

  // The time that it takes, in multiplications.
  int64_t cost() const {
    constexpr int64_t kForActivation = 10;  // To transform one value.
    constexpr int64_t kForWeight = 24;
    const int64_t pairs = sources.extent * targets.extent;
    const int64_t transformed = sources.extent * targets.count + targets.extent * sources.count;
    return points * (tiles * (pairs + kForActivation * transformed) + sharing.shares * kForWeight * pairs);
  }

  Convolution conv;
  bool backward;
  bool makes_weights;
  Triple taps;
  Triple source_extent;
  Triple target_extent;
  Triple padding;
  Tiling tiling;
  int64_t points = 1;
  int64_t tiles;
  Blocks sources;  // The channels of each.
  Blocks targets;
  Sharing sharing;
};

class WinogradKernel : public CpuKernel {
 public:
  explicit WinogradKernel(const Plan& plan)
      : plan_(plan),
        strips_(winograd_ops().algorithm(static_cast<int>(plan.tiling.size[0]), plan.taps[0]),
                winograd_ops().algorithm(static_cast<int>(plan.tiling.size[1]), plan.taps[1]), gemm_.lanes),
        widest_(round_up(std::max(plan.sources.largest(), plan.targets.largest()), gemm_.lanes)),
        strip_floats_(Strips::scratch_floats(widest_)) {}

  int64_t workspace_bytes() const final { return workspace_.bytes(); }

 protected:
  // Each output channel's taps are one tile.
  static constexpr Tiling kWeightTiling{{1, 3, 3}, {1, 1, 1}};

  Volume source(const float* data) const {
    return Volume::dense(data, plan_.source_extent, plan_.sources.extent, plan_.padding);
  }
  Volume target(const float* data) const { return Volume::dense(data, plan_.target_extent, plan_.targets.extent); }
  Volume weights(const float* data) const { return Volume::dense(data, plan_.taps, plan_.conv.in_channels); }

  int64_t batch_size(int64_t floats_for_tile, int64_t fewest) const {
    const int64_t fitting = kPlaneFloats / (strips_.plane_points() * floats_for_tile) / 12 * 12;
    return std::min(std::max(fitting, fewest), round_up(plan_.tiles, 12));
  }

  // Calls visit(tiles, whether they are the first) for each batch of a share.
  template <typename Visit>
  void for_each_batch(int64_t share, Visit visit) const {
    const Range own = part_of(plan_.tiles, plan_.sharing.shares, share);
    const Blocks batches = Blocks::up_to(batch_, std::max<int64_t>(length(own), 1), kTileRows);
    for (int64_t index = 0; index < batches.count; ++index) {
      const auto [begin, end] = batches[index];
      visit(Range{own.begin + begin, std::min(own.begin + end, own.end)}, index == 0);
    }
  }

  Gemm gemm_ = gemm();
  Plan plan_;
  Strips strips_;
  int64_t widest_;  // Block of channels.
  int64_t strip_floats_;
  int64_t batch_ = 0;
  Workspace workspace_{};
};

// The forward and input passes. Scratch memory holds a strip, a plane of tiles, and the weights.
class ActivationPass final : public WinogradKernel {
 public:
  explicit ActivationPass(const Plan& plan) : WinogradKernel(plan) {
    batch_ = batch_size(widest_, kFewestTiles);
    slot_floats_ = spread(batch_ * widest_);
    weights_offset_ = strip_floats_ + (strips_.plane_points() + 1) * slot_floats_;
    point_floats_ = spread(gemm_.panel_floats(plan.sources.largest(), plan.targets.largest()));
    workspace_ = {plan.sharing, weights_offset_ + plan.points * point_floats_};
  }

  void run(const Addresses& addresses) override {
    workspace_.for_each_place(addresses, [&](int64_t share, int64_t group, float* scratch) {
      const Range blocks = part_of(plan_.targets.count, plan_.sharing.groups, group);
      for (int64_t column = blocks.begin; column < blocks.end; ++column) {
        for (int64_t depth = 0; depth < plan_.sources.count; ++depth) {
          transform_weights(addresses.input(1), plan_.sources[depth], plan_.targets[column], scratch);
          const Volume from = source(addresses.input(0)).part(plan_.sources[depth]);
          const Volume to = target(addresses.output(0)).part(plan_.targets[column]);
          for_each_batch(share, [&](Range tiles, bool /*is_first*/) { convolve(from, to, tiles, depth > 0, scratch); });
        }
      }
    });
  }

 private:
  Panels weights_at(int64_t point, int64_t sources, int64_t targets, float* scratch) const {
    return gemm_.panels(scratch + weights_offset_ + point * point_floats_, sources, targets);
  }

  void transform_weights(const float* data, Range sources, Range targets, float* scratch) const {
    const Range outs = plan_.backward ? sources : targets;
    const Volume stored = weights(data).part(plan_.backward ? targets : sources);
    const Volume volume = plan_.backward ? stored.mirrored() : stored;
    const int64_t step = std::min(batch_, kLineFloats);
    const int64_t stride = round_up(volume.channels, gemm_.lanes);
    const Plane plane{scratch + strip_floats_, spread(step * stride), stride};
    for (int64_t first = outs.begin; first < outs.end; first += step) {
      const Range some{first, std::min(first + step, outs.end)};
      for (int z = 0; z < strips_.depth_points(); ++z) {
        strips_.to_points({&Algorithm::filter, volume, kWeightTiling, some, z, plane, scratch});
        for (int point = 0; point < strips_.plane_points(); ++point) {
          const Matrix matrix{{plane.at(point), plane.tile_stride}, length(some), volume.channels};
          const Panels to = weights_at(z * strips_.plane_points() + point, length(sources), length(targets), scratch);
          if (plan_.backward) {
            gemm_.pack(matrix, to.from(first - outs.begin), 0);
          } else {
            gemm_.pack(matrix.transposed(), to, first - outs.begin);
          }
        }
      }
    }
  }

  void convolve(const Volume& from, const Volume& to, Range tiles, bool accumulate, float* scratch) const {
    // A point's products overwrite the factors of the point before it.
    const Plane products{scratch + strip_floats_, slot_floats_, round_up(to.channels, gemm_.lanes)};
    const Plane factors{products.at(1), slot_floats_, round_up(from.channels, gemm_.lanes)};
    const Segment whole{0, 0, from.channels};
    for (int z = 0; z < strips_.depth_points(); ++z) {
      strips_.to_points({&Algorithm::data, from, plan_.tiling, tiles, z, factors, scratch});
      for (int point = 0; point < strips_.plane_points(); ++point) {
        const Panels weights = weights_at(z * strips_.plane_points() + point, from.channels, to.channels, scratch);
        const Matrix next{{weights.data + point_floats_, point_floats_}, 1, point_floats_};
        gemm_.multiply({
            .rows = length(tiles),
            .columns = products.tile_stride,
            .segments = {&whole, 1},
            .a = {factors.at(point), factors.tile_stride},
            .b = weights,
            .c = {products.at(point), products.tile_stride},
            .longest_sum = plan_.backward ? kLongestBackwardSum : kLongestForwardSum,
            .upcoming = {&next, 1},
        });
      }
      strips_.from_points({&Algorithm::result, to, plan_.tiling, tiles, z, products, scratch}, accumulate);
    }
  }

  int64_t slot_floats_;   // For one point of a batch.
  int64_t point_floats_;  // For one point of the weights.
  int64_t weights_offset_;
};

// Scratch memory holds a strip, a plane of x, one of dy, and the sums for every point.
class WeightPass final : public WinogradKernel {
 public:
  explicit WeightPass(const Plan& plan)
      : WinogradKernel(plan),
        x_stride_(uneven(plan.sources.largest())),
        dy_stride_(uneven(plan.targets.largest())),
        sum_stride_(round_up(plan.sources.largest(), gemm_.lanes)),
        point_floats_(spread(plan.targets.largest() * sum_stride_)) {
    batch_ = batch_size(x_stride_ + dy_stride_, 2 * kFewestTiles);  // Its sums are both read and written.
    dy_offset_ = strip_floats_ + strips_.plane_points() * spread(batch_ * x_stride_);
    sums_offset_ = dy_offset_ + strips_.plane_points() * spread(batch_ * dy_stride_);
    workspace_ = {plan.sharing, sums_offset_ + plan.points * point_floats_, plan.conv.weight_shape().count()};
  }

  void run(const Addresses& addresses) override {
    workspace_.for_each_place(addresses, [&](int64_t share, int64_t group, float* scratch) {
      const Range blocks = part_of(plan_.targets.count * plan_.sources.count, plan_.sharing.groups, group);
      for (int64_t block = blocks.begin; block < blocks.end; ++block) {
        const Range ins = plan_.sources[block % plan_.sources.count];
        const Range outs = plan_.targets[block / plan_.sources.count];
        const Volume x = source(addresses.input(0)).part(ins);
        const Volume dy = target(addresses.input(1)).part(outs);
        for_each_batch(share, [&](Range tiles, bool is_first) { add(x, dy, tiles, is_first, scratch); });
        const Volume result = weights(workspace_.result(addresses, share)).part(ins);
        for (int z = 0; z < strips_.depth_points(); ++z) {
          strips_.from_points(
              {&Algorithm::filter_transposed, result, kWeightTiling, outs, z, sums(z, scratch), scratch}, false);
        }
      }
    });
    workspace_.sum_results(addresses);
  }

 private:
  // Both factors are read down their columns, so long rows must not all start in the same few sets of the cache.
  int64_t uneven(int64_t channels) const { return channels > 64 ? spread(channels) : round_up(channels, gemm_.lanes); }

  Plane sums(int z, float* scratch) const {
    return {scratch + sums_offset_ + z * strips_.plane_points() * point_floats_, point_floats_, sum_stride_};
  }

  void add(const Volume& x, const Volume& dy, Range tiles, bool is_first, float* scratch) const {
    const Plane x_plane{scratch + strip_floats_, spread(batch_ * x_stride_), x_stride_};
    const Plane dy_plane{scratch + dy_offset_, spread(batch_ * dy_stride_), dy_stride_};
    const Segment whole{0, 0, length(tiles)};
    for (int z = 0; z < strips_.depth_points(); ++z) {
      strips_.to_points({&Algorithm::data, x, plan_.tiling, tiles, z, x_plane, scratch});
      strips_.to_points({&Algorithm::result_transposed, dy, plan_.tiling, tiles, z, dy_plane, scratch});
      const Plane totals = sums(z, scratch);
      for (int point = 0; point < strips_.plane_points(); ++point) {
        const std::array<Matrix, 3> next{{
            {{x_plane.at(point + 1), x_plane.point_stride}, 1, length(tiles) * x_stride_},
            {{dy_plane.at(point + 1), dy_plane.point_stride}, 1, length(tiles) * dy_stride_},
            {{totals.at(point + 1), point_floats_}, 1, point_floats_},
        }};
        gemm_.multiply({
            .rows = dy.channels,
            .columns = round_up(x.channels, gemm_.lanes),
            .segments = {&whole, 1},
            .a = {dy_plane.at(point), 1},
            .a_depth_stride = dy_stride_,
            .b = gemm_.in_place(x_plane.at(point), x_stride_),
            .c = {totals.at(point), sum_stride_},
            .accumulate = !is_first,
            .upcoming = next,
        });
      }
    }
  }

  int64_t x_stride_;
  int64_t dy_stride_;
  int64_t sum_stride_;
  int64_t point_floats_;
  int64_t dy_offset_;
  int64_t sums_offset_;
};

}  // namespace

KernelPtr make_winograd_conv(const Launch& launch, WinogradTile tile) {
  const Plan plan(launch, tile);
  if (plan.makes_weights) return std::make_unique<WeightPass>(plan);
  return std::make_unique<ActivationPass>(plan);
}

std::optional<WinogradTile> best_winograd_tile(const Launch& launch) {
  const auto& conv = launch.get<Convolution>();
  const auto& [depth, height, width] = conv.window.axes;
  const auto has = [](const WindowAxis& axis, int taps) {
    return axis.kernel == taps && axis.stride == 1 && axis.dilation == 1;
  };
  if (!has(height, 3) || !has(width, 3) || !(has(depth, 3) || has(depth, 1))) return std::nullopt;
  if (std::min(conv.in_channels, conv.out_channels) < 8) return std::nullopt;

  // Each larger tile rounds worse, and must be a tenth faster to be worth it.
  std::optional<WinogradTile> best;
  int64_t least = conv.batch * count_links(conv.window) * conv.in_channels * conv.out_channels;
  for (const WinogradTile tile : kWinogradTiles) {
    if (tile.depth > 1 && depth.kernel == 1) continue;
    if (const int64_t cost = Plan(launch, tile).cost(); cost < least - least / 10) {
      best = tile;
      least = cost;
    }
  }
  return best;
}

}  // namespace traind::cpu
