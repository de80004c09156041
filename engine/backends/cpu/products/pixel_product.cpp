// Activations are read in place, with no im2col. A thread packs a block of the weights that stays in L2, and runs its
// share of the pixels past it.

#include "engine/backends/cpu/products/direct.h"
#include "engine/backends/cpu/products/sharing.h"

namespace traind::cpu {
namespace {

constexpr int64_t kPackedFloats = 48 << 10;
constexpr int64_t kDeepest = 512;  // Six rows this long stay in L1 while the weights stream through it.
constexpr int64_t kRowsAtOnce = 40 * kTileRows;
constexpr int64_t kRowsForPacking = 256;   // A share with fewer rows spends too much of its time packing.
constexpr int64_t kSliceFloats = 1 << 16;  // Regions take turns over this much of the activations, which L2 holds.

// Forward errors decide which side of a ReLU a value falls on, so they are kept as small as PyTorch's.
constexpr int64_t kLongestForwardSum = 128;

class PixelKernel final : public CpuKernel {
 public:
  explicit PixelKernel(const PixelProduct& product) : product_(product), taps_(live_taps(product.window)) {
    const int64_t taps = std::max<int64_t>(std::ssize(taps_), 1);
    const int64_t rows = product.batch * own_pixels();
    const int64_t deepest = taps == 1 ? kDeepest : kPackedFloats / std::min<int64_t>(product.columns, 64) / taps;
    depths_ = Blocks::up_to(deepest, product.depth, deepest < kLineFloats ? 1 : kLineFloats);
    columns_ = Blocks::up_to(kPackedFloats / (taps * depths_.largest()), product.columns, gemm_.panel_width);
    const int64_t work = product.batch * count_links(product.window) * product.depth * product.columns;
    const Sharing sharing = Sharing::of(work, rows / kRowsForPacking, columns_.units());
    columns_ = columns_.for_groups(sharing.groups);
    packed_floats_ = gemm_.panel_floats(taps * depths_.largest(), columns_.largest());
    workspace_ = {sharing, packed_floats_ + round_up(taps * sizeof(Segment) / sizeof(float), kLineFloats)};

    const int64_t floats = product.batch * linked_pixels() * depths_.largest() + rows * columns_.largest();
    const bool is_one_region = product.window.is_pointwise();
    slices_ = is_one_region ? 1 : std::max<int64_t>(std::min(floats / kSliceFloats, rows / 1024) / sharing.shares, 1);
  }

  int64_t workspace_bytes() const override { return workspace_.bytes(); }

  void prepare() override {
    regions_ = Region::all(product_.window, product_.side, product_.batch);
    tap_slots_.resize(product_.window.taps());
    for (int64_t slot = 0; slot < std::ssize(taps_); ++slot) tap_slots_[taps_[slot]] = slot;
  }

  void run(const Addresses& addresses) override {
    workspace_.for_each_place(addresses, [&](int64_t share, int64_t group, float* scratch) {
      const Range blocks = part_of(columns_.count, workspace_.sharing.groups, group);
      for (int64_t column = blocks.begin; column < blocks.end; ++column) {
        for (int64_t depth = 0; depth < depths_.count; ++depth) {
          const Block block = pack(addresses.input(1), depths_[depth], columns_[column], scratch);
          for (int64_t slice = share * slices_; slice < (share + 1) * slices_; ++slice) {
            multiply(addresses, block, slice);
          }
        }
      }
    });
  }

 private:
  struct Block {
    Range depth;
    Range columns;
    Panels weights;
    Segment* segments;  // Room for one for each tap.
  };

  int64_t own_pixels() const {
    return product_.side == Side::kOutput ? product_.window.output_pixels() : product_.window.input_pixels();
  }
  int64_t linked_pixels() const {
    return product_.side == Side::kOutput ? product_.window.input_pixels() : product_.window.output_pixels();
  }

  Block pack(const float* b, Range depth, Range columns, float* scratch) const {
    const Panels weights = gemm_.panels(scratch, std::ssize(taps_) * length(depth), length(columns));
    const float* corner = b + depth.begin * product_.b_depth_stride + columns.begin * product_.b_column_stride;
    for (const int64_t tap : taps_) {
      const Rows rows{corner + tap * product_.b_tap_stride, product_.b_depth_stride};
      gemm_.pack({rows, length(depth), length(columns), product_.b_column_stride},
                 weights.from(tap_slots_[tap] * length(depth)), 0);
    }
    return {depth, columns, weights, reinterpret_cast<Segment*>(scratch + packed_floats_)};
  }

  // Neighbouring taps are often neighbours in memory too, which matters when there are few channels.
  std::span<const Segment> segments_of(const Region& region, const Block& block) const {
    const int64_t depth = length(block.depth);
    Segment* end = block.segments;
    for (const auto& [tap, distance] : region.links()) {
      const Segment next{distance * product_.depth, tap_slots_[tap] * depth, depth};
      if (end != block.segments && next.b_row == end[-1].b_row + end[-1].length &&
          next.a_offset == end[-1].a_offset + end[-1].length) {
        end[-1].length += depth;
      } else {
        *end++ = next;
      }
    }
    return {block.segments, end};
  }

  void multiply(const Addresses& addresses, const Block& block, int64_t slice) const {
    const Pixels a{addresses.input(0) + block.depth.begin * product_.a_depth_stride, product_.a_sample_stride,
                   product_.depth};
    const Pixels c{addresses.output(0) + block.columns.begin, own_pixels() * product_.columns, product_.columns};
    std::array<int64_t, kRowsAtOnce> a_offsets;
    std::array<int64_t, kRowsAtOnce> c_offsets;
    for (const Region& region : regions_) {
      const Range own = Blocks{region.rows(), kTileRows, workspace_.sharing.shares * slices_}[slice];
      if (length(own) <= 0 || (region.links().empty() && block.depth.begin > 0)) continue;
      const std::span<const Segment> segments = segments_of(region, block);
      for (int64_t top = own.begin; top < own.end; top += kRowsAtOnce) {
        const Range rows{top, std::min(top + kRowsAtOnce, own.end)};
        gemm_.multiply({
            .rows = length(rows),
            .columns = length(block.columns),
            .segments = segments,
            .a = region.linked(rows, a, a_offsets.data()),
            .a_depth_stride = product_.a_depth_stride,
            .b = block.weights,
            .c = region.own(rows, c, c_offsets.data()),
            .accumulate = block.depth.begin > 0,
            .longest_sum = product_.side == Side::kOutput ? kLongestForwardSum : kDeepest,
        });
      }
    }
  }

  Gemm gemm_ = gemm();
  PixelProduct product_;
  std::vector<int64_t> taps_;
  std::vector<int64_t> tap_slots_;  // By tap: its place in taps_.
  std::vector<Region> regions_;
  Blocks depths_;
  Blocks columns_;
  int64_t slices_;  // Of each share.
  int64_t packed_floats_;
  Workspace workspace_;
};

}  // namespace

KernelPtr make_pixel_product(const PixelProduct& product) { return std::make_unique<PixelKernel>(product); }

}  // namespace traind::cpu
