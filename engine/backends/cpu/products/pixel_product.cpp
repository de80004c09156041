// Activations are read in place, with no im2col. A task is a slice of the pixels for some of the columns. A thread
// packs the weights of those columns, unless its last task did, in blocks that stay in L2 while the slice goes past.

#include <utility>

#include "engine/backends/cpu/products/direct.h"
#include "engine/backends/cpu/products/sharing.h"

namespace traind::cpu {
namespace {

constexpr int64_t kBlockFloats = 64 << 10;
constexpr int64_t kPackedFloats = 1 << 20;  // The limit on packed weights, over the whole depth.
constexpr int64_t kDeepest = 512;           // Six rows this long stay in L1 while the weights stream through it.
constexpr int64_t kRowsAtOnce = 40 * kTileRows;
constexpr int64_t kSliceFloats = 1 << 17;  // Regions and blocks take turns over this much of the activations.

// A slice with fewer rows would not repay fetching the weights or, cut into regions, fill its tiles.
constexpr int64_t kFewestRows = 96;
constexpr int64_t kFewestRowsOfRegions = 768;

// Forward errors decide which side of a ReLU a value falls on, so they are kept as small as PyTorch's.
constexpr int64_t kLongestForwardSum = 128;

class PixelKernel final : public CpuKernel {
 public:
  explicit PixelKernel(const PixelProduct& product) : product_(product), taps_(live_taps(product.window)) {
    const int64_t taps = std::max<int64_t>(std::ssize(taps_), 1);
    const int64_t rows = product.batch * own_pixels();
    const int64_t deepest = taps == 1 ? kDeepest : kBlockFloats / std::min<int64_t>(product.columns, 64) / taps;
    depths_ = Blocks::up_to(deepest, product.depth, deepest < kLineFloats ? 1 : kLineFloats);
    const int64_t widest = std::min(kBlockFloats / depths_.largest(), kPackedFloats / product.depth) / taps;
    columns_ = Blocks::up_to(widest, product.columns, gemm_.panel_width);

    // For enough tasks, the rows are cut as far as that is free, then the columns, and then the rows again.
    const int64_t tasks =
        tasks_for_product(product.batch * count_links(product.window) * product.depth * product.columns);
    const int64_t threads = tasks > 1 ? thread_count() : 1;
    const int64_t floats = product.batch * linked_pixels() * depths_.largest() + rows * columns_.largest();
    const int64_t most_slices =
        std::max<int64_t>(rows / (product.window.is_pointwise() ? kFewestRows : kFewestRowsOfRegions), 1);
    slices_ = std::min(std::max(floats / kSliceFloats, ceil_div(tasks, columns_.count)), most_slices);
    columns_.count = std::max(columns_.count, std::min(tasks / slices_, columns_.units() / 4));
    slices_ = std::max(slices_, std::min(ceil_div(threads, columns_.count), ceil_div(rows, kTileRows)));
    columns_.count = std::max(columns_.count, std::min(ceil_div(threads, slices_), columns_.units()));

    block_floats_ = gemm_.panel_floats(taps * depths_.largest(), columns_.largest());
    workspace_ = {threads,
                  depths_.count * block_floats_ + round_up(taps * sizeof(Segment) / sizeof(float), kLineFloats)};
  }

  int64_t workspace_bytes() const override { return workspace_.bytes(); }

  void prepare() override {
    regions_ = Region::all(product_.window, product_.side, product_.batch);
    packed_.resize(workspace_.threads);
    tap_slots_.resize(product_.window.taps());
    for (int64_t slot = 0; slot < std::ssize(taps_); ++slot) tap_slots_[taps_[slot]] = slot;
  }

  void run(const Addresses& addresses) override {
    std::ranges::fill(packed_, kNothing);
    workspace_.for_each_task(addresses, columns_.count * slices_, [&](int64_t task, int thread, float* scratch) {
      const int64_t column = task / slices_;
      const bool is_packed = std::exchange(packed_[thread], column) == column;
      for (int64_t depth = 0; depth < depths_.count; ++depth) {
        const Block block = block_in(scratch, depth, column);
        if (!is_packed) pack(addresses.input(1), block);
        multiply(addresses, block, task % slices_);
      }
    });
  }

 private:
  static constexpr int64_t kNothing = -1;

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

  Block block_in(float* scratch, int64_t depth, int64_t column) const {
    const int64_t rows = std::ssize(taps_) * length(depths_[depth]);
    return {depths_[depth], columns_[column],
            gemm_.panels(scratch + depth * block_floats_, rows, length(columns_[column])),
            reinterpret_cast<Segment*>(scratch + depths_.count * block_floats_)};
  }

  void pack(const float* b, const Block& block) const {
    const int64_t depth = length(block.depth);
    const float* corner =
        b + block.depth.begin * product_.b_depth_stride + block.columns.begin * product_.b_column_stride;
    for (const int64_t tap : taps_) {
      const Rows rows{corner + tap * product_.b_tap_stride, product_.b_depth_stride};
      gemm_.pack({rows, depth, length(block.columns), product_.b_column_stride},
                 block.weights.from(tap_slots_[tap] * depth), 0);
    }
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
      const Range own = Blocks{region.rows(), kTileRows, slices_}[slice];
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
  int64_t slices_;
  int64_t block_floats_;
  Workspace workspace_;
  std::vector<int64_t> packed_;  // By thread: the block of columns whose weights it has packed.
};

}  // namespace

KernelPtr make_pixel_product(const PixelProduct& product) { return std::make_unique<PixelKernel>(product); }

}  // namespace traind::cpu
