// Winograd's convolution, in all three passes. A block of the channels' weights, or of their gradient, is held in the
// transformed domain. The tiles go past it a batch at a time, with one matrix product for each point, so no activation
// is ever transformed whole.

#include "engine/backends/cpu/products/convolutions.h"
#include "engine/backends/cpu/products/regions.h"
#include "engine/backends/cpu/products/sharing.h"
#include "engine/backends/cpu/products/winograd_strips.h"

namespace traind::cpu {
namespace {

constexpr int64_t kWidestBlock = 256;
constexpr int64_t kPlaneFloats = 96 << 10;  // The size of a batch of tiles, which fills most of L2.
constexpr int64_t kFewestTiles = 48;     // The fewest tiles in a batch. With fewer, loading the weights would dominate.
constexpr int64_t kTilesForShare = 384;  // A share with fewer tiles spends too long transforming its sums.
constexpr int64_t kCopiedFloats = 1 << 18;  // For each thread, the limit on the shares' copies of the gradient.

// The result's transform magnifies the rounding errors of a sum, so the forward pass keeps its sums short.
constexpr int64_t kLongestForwardSum = 64;
constexpr int64_t kLongestBackwardSum = 128;

// The limit on the transformed weights, which all threads read.
constexpr int64_t kWeightFloats = 5 << 20;

// Each thread has its own sums for the weight gradient: an equal part of kWeightFloats, clamped to 2 to 10 MiB.
int64_t sum_floats() { return std::clamp<int64_t>(kWeightFloats / thread_count(), 1 << 19, 5 << 19); }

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
    while (points * sources.largest() * targets.largest() > (makes_weights ? sum_floats() : kWeightFloats)) {
      ++(sources.largest() >= targets.largest() ? sources : targets).count;
    }
    const int64_t tasks = tasks_for_product(points * tiles * sources.extent * targets.extent);
    threads = tasks > 1 ? thread_count() : 1;
    if (makes_weights && threads > 1) {
      const int64_t copies = 1 + threads * kCopiedFloats / conv.weight_shape().count();
      shares =
          std::max<int64_t>(std::min({tiles / kTilesForShare, copies, tasks / (sources.count * targets.count)}), 1);
      if (shares > threads) shares -= shares % threads;
      cut_for_threads(targets, sources, shares);
    }
  }

  // The pass's estimated time, in multiplications.
  int64_t cost() const {
    constexpr int64_t kForActivation = 10;  // The cost of transforming one value.
    constexpr int64_t kForWeight = 24;
    const int64_t pairs = sources.extent * targets.extent;
    const int64_t transformed = sources.extent * targets.count + targets.extent * sources.count;
    return points * (tiles * (pairs + kForActivation * transformed) + shares * kForWeight * pairs);
  }

  Convolution conv;
  bool backward;
  bool makes_weights;
  Triple taps;
  Triple source_extent;
  Triple target_extent;
  Triple padding;
  TileGrid tiling;
  int64_t points = 1;
  int64_t tiles;
  Blocks sources;  // `sources` and `targets` split the two tensors' channels into blocks.
  Blocks targets;
  int64_t threads;
  int64_t shares = 1;  // The parts that the tiles are split into, each with its own sums for the weight gradient.
};

class WinogradKernel : public CpuKernel {
 public:
  explicit WinogradKernel(const Plan& plan)
      : plan_(plan),
        strips_(winograd_ops().algorithm(static_cast<int>(plan.tiling.size[0]), plan.taps[0]),
                winograd_ops().algorithm(static_cast<int>(plan.tiling.size[1]), plan.taps[1]), gemm_.lanes),
        widest_(round_up(std::max(plan.sources.largest(), plan.targets.largest()), gemm_.lanes)),
        strip_floats_(StripTransformer::scratch_floats(widest_)) {}

 protected:
  // Each output channel's taps are one tile.
  static constexpr TileGrid kWeightTiling{{1, 3, 3}, {1, 1, 1}};

  Volume source(const float* data) const {
    return Volume::dense(data, plan_.source_extent, plan_.sources.extent, plan_.padding);
  }
  Volume target(const float* data) const { return Volume::dense(data, plan_.target_extent, plan_.targets.extent); }
  Volume weights(const float* data) const { return Volume::dense(data, plan_.taps, plan_.conv.in_channels); }

  int64_t batch_size(int64_t floats_for_tile, int64_t fewest) const {
    const int64_t fitting = kPlaneFloats / (strips_.plane_points() * floats_for_tile) / 12 * 12;
    return std::min(std::max(fitting, fewest), round_up(plan_.tiles, 12));
  }

  Gemm gemm_ = gemm();
  Plan plan_;
  StripTransformer strips_;
  int64_t widest_;  // The largest block of channels, padded to whole vectors.
  int64_t strip_floats_;
  int64_t batch_ = 0;
  Workspace workspace_{};
};

// The forward and input passes. Scratch memory holds a strip and a plane of tiles, and the weights follow all threads'.
class ActivationPass final : public WinogradKernel {
 public:
  explicit ActivationPass(const Plan& plan)
      : WinogradKernel(plan), batches_(Blocks::up_to(batch_size(widest_, kFewestTiles), plan.tiles, kTileRows)) {
    // Too few batches for the threads are cut along the channels, where each part has to transform its tiles again.
    groups_ = std::max<int64_t>(plan.threads / batches_.count, 1);
    if (groups_ == 1) batches_.count = std::min(round_up(batches_.count, plan.threads), batches_.units());
    batch_ = round_up(batches_.largest(), kTileRows);
    slot_floats_ = spread(batch_ * widest_);
    point_floats_ = spread(gemm_.panel_floats(plan.sources.largest(), plan.targets.largest()));
    workspace_ = {plan.threads, strip_floats_ + (strips_.plane_points() + 1) * slot_floats_};
  }

  int64_t workspace_bytes() const override {
    return workspace_.bytes() + plan_.points * point_floats_ * size_of(DType::kF32);
  }

  void run(const Addresses& addresses) override {
    auto* transformed = reinterpret_cast<float*>(addresses.workspace + workspace_.bytes());
    for (int64_t column = 0; column < plan_.targets.count; ++column) {
      for (int64_t depth = 0; depth < plan_.sources.count; ++depth) {
        const Range sources = plan_.sources[depth];
        const Range targets = plan_.targets[column];
        const Panels weights = gemm_.panels(transformed, length(sources), length(targets));
        const Blocks outs = Blocks::up_to(kLineFloats, length(plan_.backward ? sources : targets), kLineFloats);
        workspace_.for_each_task(addresses, outs.count, [&](int64_t task, int /*thread*/, float* scratch) {
          transform_weights(addresses.input(1), sources, targets, outs[task], weights, scratch);
        });

        const Volume from = source(addresses.input(0)).part(sources);
        const Volume to = target(addresses.output(0)).part(targets);
        const Blocks groups{length(targets), gemm_.panel_width,
                            std::min(groups_, ceil_div(length(targets), gemm_.panel_width))};
        workspace_.for_each_task(addresses, batches_.count * groups.count,
                                 [&](int64_t task, int /*thread*/, float* scratch) {
                                   const Range group = groups[task % groups.count];
                                   convolve(from, to.part(group), weights.from(0, group.begin),
                                            batches_[task / groups.count], depth > 0, scratch);
                                 });
      }
    }
  }

 private:
  Panels at_point(Panels weights, int64_t point) const {
    weights.data += point * point_floats_;
    return weights;
  }

  // `part` counts from the block's first output channel.
  void transform_weights(const float* data, Range sources, Range targets, Range part, const Panels& first_point,
                         float* scratch) const {
    const Range outs = plan_.backward ? sources : targets;
    const Volume stored = weights(data).part(plan_.backward ? targets : sources);
    const Volume volume = plan_.backward ? stored.mirrored() : stored;
    const int64_t step = std::min(batch_, kLineFloats);
    const int64_t stride = round_up(volume.channels, gemm_.lanes);
    const Plane plane{scratch + strip_floats_, spread(step * stride), stride};
    for (int64_t first = outs.begin + part.begin; first < outs.begin + part.end; first += step) {
      const Range some{first, std::min(first + step, outs.begin + part.end)};
      for (int z = 0; z < strips_.depth_points(); ++z) {
        strips_.to_points({&Algorithm::filter, volume, kWeightTiling, some, z, plane, scratch});
        for (int point = 0; point < strips_.plane_points(); ++point) {
          const Matrix matrix{{plane.at(point), plane.tile_stride}, length(some), volume.channels};
          const Panels to = at_point(first_point, z * strips_.plane_points() + point);
          if (plan_.backward) {
            gemm_.pack(matrix, to.from(first - outs.begin), 0);
          } else {
            gemm_.pack(matrix.transposed(), to, first - outs.begin);
          }
        }
      }
    }
  }

  void convolve(const Volume& from, const Volume& to, const Panels& first_point, Range tiles, bool accumulate,
                float* scratch) const {
    // A point's products overwrite the factors of the point before it.
    const Plane products{scratch + strip_floats_, slot_floats_, round_up(to.channels, gemm_.lanes)};
    const Plane factors{products.at(1), slot_floats_, round_up(from.channels, gemm_.lanes)};
    const Segment whole{0, 0, from.channels};
    for (int z = 0; z < strips_.depth_points(); ++z) {
      strips_.to_points({&Algorithm::data, from, plan_.tiling, tiles, z, factors, scratch});
      for (int point = 0; point < strips_.plane_points(); ++point) {
        const Panels weights = at_point(first_point, z * strips_.plane_points() + point);
        const Matrix next{{weights.data + point_floats_}, 1, gemm_.panel_floats(from.channels, to.channels)};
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

  Blocks batches_;
  int64_t groups_;
  int64_t slot_floats_;   // For one point of a batch.
  int64_t point_floats_;  // For one point of the weights.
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
    batch_ = batch_size(x_stride_ + dy_stride_, 2 * kFewestTiles);  // Larger, as the sums are both read and written.
    dy_offset_ = strip_floats_ + strips_.plane_points() * spread(batch_ * x_stride_);
    sums_offset_ = dy_offset_ + strips_.plane_points() * spread(batch_ * dy_stride_);
    workspace_ = {plan.threads, sums_offset_ + plan.points * point_floats_, plan.shares,
                  plan.conv.weight_shape().count()};
  }

  int64_t workspace_bytes() const override { return workspace_.bytes(); }

  void run(const Addresses& addresses) override {
    const int64_t blocks = plan_.targets.count * plan_.sources.count;
    workspace_.for_each_task(addresses, plan_.shares * blocks, [&](int64_t task, int /*thread*/, float* scratch) {
      const int64_t share = task / blocks;
      const Range ins = plan_.sources[task % plan_.sources.count];
      const Range outs = plan_.targets[task % blocks / plan_.sources.count];
      const Volume x = source(addresses.input(0)).part(ins);
      const Volume dy = target(addresses.input(1)).part(outs);
      const Range own = part_of(plan_.tiles, plan_.shares, share);
      const Blocks batches = Blocks::up_to(batch_, length(own), kTileRows);
      for (int64_t index = 0; index < batches.count; ++index) {
        const auto [begin, end] = batches[index];
        add(x, dy, {own.begin + begin, own.begin + end}, index == 0, scratch);
      }
      const Volume result = weights(workspace_.result(addresses, share)).part(ins);
      for (int z = 0; z < strips_.depth_points(); ++z) {
        strips_.from_points({&Algorithm::filter_transposed, result, kWeightTiling, outs, z, sums(z, scratch), scratch},
                            false);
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
