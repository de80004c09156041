// Matmul, and a convolution's forward and input passes, as one matrix product for each pixel of the result.
//
// A tile's rows are the same pixel of several samples. They share their padding, so padded taps and the holes of a
// strided gradient are skipped rather than multiplied, and activations are read in place with no im2col.

#include "engine/backends/cpu/products/convolutions.h"
#include "engine/backends/cpu/products/gemm.h"
#include "engine/backends/cpu/threads.h"
#include "engine/ops/convolution.h"
#include "engine/tensor/arithmetic.h"

namespace traind::cpu {
namespace {

constexpr int64_t kPackedRows = 1024;  // 256 KiB of panels, which stay in L2.

// c[row][pixel][column] = the sum, over the pixel's taps and the depth, of a[row][linked pixel][k] * b[tap][k][column].
struct PixelProduct {
  Window window{.rank = 1};
  bool backward = false;  // The result's pixels are the window's inputs.
  int64_t rows;
  int64_t depth;
  int64_t columns;
  int64_t a_row_stride;
  int64_t a_depth_stride = 1;
  int64_t b_tap_stride = 0;
  int64_t b_depth_stride;
  int64_t b_column_stride;

  int64_t pixels() const { return backward ? window.input_pixels() : window.output_pixels(); }

  template <typename Visit>
  void for_each_link(int64_t pixel, Visit visit) const {
    backward ? window.for_each_reader(pixel, visit) : window.for_each_source(pixel, visit);
  }
};

// The taps that read something other than padding. A 3x3 kernel on a 1x1 image has one.
std::vector<int64_t> live_taps(const Window& window) {
  const auto is_live = [](const WindowAxis& axis, int64_t tap) {
    for (int64_t position = 0; position < axis.output; ++position) {
      if (axis.source(position, tap) >= 0) return true;
    }
    return false;
  };
  const auto& [depth, height, width] = window.axes;
  std::vector<int64_t> taps;
  for (int64_t tap = 0; tap < window.taps(); ++tap) {
    const int64_t row = tap / width.kernel;
    if (is_live(depth, row / height.kernel) && is_live(height, row % height.kernel) &&
        is_live(width, tap % width.kernel)) {
      taps.push_back(tap);
    }
  }
  return taps;
}

// A task packs some columns of b, a block of the depth at a time, and runs some of the tiles past them.
class PixelGemm final : public CpuKernel {
 public:
  explicit PixelGemm(const PixelProduct& product)
      : product_(product), taps_(live_taps(product.window)), tap_slots_(product.window.taps()) {
    for (int64_t slot = 0; slot < std::ssize(taps_); ++slot) tap_slots_[taps_[slot]] = slot;
    const int64_t tap_count = std::max<int64_t>(std::ssize(taps_), 1);
    depth_block_ = even_block(product.depth, std::max<int64_t>(kPackedRows / tap_count, 1));
    panel_floats_ = tap_count * depth_block_ * kPanelWidth;
    const int64_t panels = ceil_div(product.columns, kPanelWidth);
    panels_per_task_ = even_block(panels, std::max<int64_t>(kPackedRows * kPanelWidth / panel_floats_, 1));
    column_blocks_ = ceil_div(panels, panels_per_task_);
    row_tiles_ = ceil_div(product.rows, kTileRows);
    shares_ = std::min(parts_for_balance(column_blocks_), row_tiles_ * product.pixels());
  }

  int64_t workspace_bytes() const override { return thread_count() * scratch_bytes(); }

  void run(const Addresses& addresses) override {
    for_each_task(column_blocks_ * shares_, [&](int64_t task, int thread) {
      const int64_t first = task % column_blocks_ * panels_per_task_ * kPanelWidth;
      const Range columns{first, std::min(first + panels_per_task_ * kPanelWidth, product_.columns)};
      const Range tiles = part_of(row_tiles_ * product_.pixels(), shares_, task / column_blocks_);
      auto* panels = reinterpret_cast<float*>(addresses.workspace + thread * scratch_bytes());
      for (int64_t k = 0; k < product_.depth; k += depth_block_) {
        const Range depth{k, std::min(k + depth_block_, product_.depth)};
        pack(addresses.input(1), depth, columns, panels);
        for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) multiply(addresses, tile, depth, columns, panels);
      }
    });
  }

 private:
  // The panels, then one pixel's segments.
  int64_t scratch_bytes() const {
    return round_up(panels_per_task_ * panel_floats_ * sizeof(float) + taps_.size() * sizeof(Segment), 64);
  }

  void pack(const float* b, Range depth, Range columns, float* panel) const {
    const int64_t length = depth.end - depth.begin;
    for (int64_t column = columns.begin; column < columns.end; column += kPanelWidth, panel += panel_floats_) {
      const float* corner = b + depth.begin * product_.b_depth_stride + column * product_.b_column_stride;
      for (const int64_t tap : taps_) {
        gemm_.pack(corner + tap * product_.b_tap_stride, product_.b_depth_stride, product_.b_column_stride, length,
                   std::min(kPanelWidth, columns.end - column), panel + tap_slots_[tap] * length * kPanelWidth);
      }
    }
  }

  void multiply(const Addresses& addresses, int64_t tile, Range depth, Range columns, float* panels) const {
    const int64_t pixel = tile % product_.pixels();
    const Range rows = part_of(product_.rows, row_tiles_, tile / product_.pixels());
    const int64_t length = depth.end - depth.begin;
    SegmentList list(reinterpret_cast<Segment*>(panels + panels_per_task_ * panel_floats_), product_.a_depth_stride);
    product_.for_each_link(pixel, [&](int64_t tap, int64_t linked) {
      list.add({linked * product_.depth, tap_slots_[tap] * length, length});
    });

    const int64_t c_row_stride = product_.pixels() * product_.columns;
    for (int64_t column = columns.begin; column < columns.end; column += kPanelWidth, panels += panel_floats_) {
      gemm_.multiply({
          .a = addresses.input(0) + rows.begin * product_.a_row_stride + depth.begin * product_.a_depth_stride,
          .a_row_stride = product_.a_row_stride,
          .a_depth_stride = product_.a_depth_stride,
          .panel = panels,
          .segments = list.segments(),
          .c = addresses.output(0) + rows.begin * c_row_stride + pixel * product_.columns + column,
          .c_row_stride = c_row_stride,
          .rows = rows.end - rows.begin,
          .columns = std::min(kPanelWidth, columns.end - column),
          .accumulate = depth.begin > 0,
          // Forward errors decide which side of a ReLU a value falls on, so they are kept as small as PyTorch's.
          .longest_sum = product_.backward ? kPackedRows : 96,
      });
    }
  }

  Gemm gemm_ = gemm();
  PixelProduct product_;
  std::vector<int64_t> taps_;
  std::vector<int64_t> tap_slots_;  // By tap: its place in taps_.
  int64_t depth_block_;
  int64_t panel_floats_;
  int64_t panels_per_task_;
  int64_t column_blocks_;
  int64_t row_tiles_;
  int64_t shares_;  // Into how many tasks the tiles of one block of columns are cut.
};

}  // namespace

KernelPtr make_matmul(const Launch& launch) {
  const Layout& a = launch.inputs[0].layout;
  const Layout& b = launch.inputs[1].layout;
  return std::make_unique<PixelGemm>(PixelProduct{
      .rows = a.shape[0],
      .depth = a.shape[1],
      .columns = b.shape[1],
      .a_row_stride = a.strides[0],
      .a_depth_stride = a.strides[1],
      .b_depth_stride = b.strides[0],
      .b_column_stride = b.strides[1],
  });
}

KernelPtr make_gemm_conv(const Launch& launch) {
  const Convolution conv = launch.get<Convolution>().flattened();
  return std::make_unique<PixelGemm>(PixelProduct{
      .window = conv.window,
      .rows = conv.batch,
      .depth = conv.in_channels,
      .columns = conv.out_channels,
      .a_row_stride = conv.window.input_pixels() * conv.in_channels,
      .b_tap_stride = conv.in_channels,
      .b_depth_stride = 1,
      .b_column_stride = conv.window.taps() * conv.in_channels,
  });
}

KernelPtr make_gemm_conv_input_gradient(const Launch& launch) {
  const Convolution conv = launch.get<Convolution>().flattened();
  return std::make_unique<PixelGemm>(PixelProduct{
      .window = conv.window,
      .backward = true,
      .rows = conv.batch,
      .depth = conv.out_channels,
      .columns = conv.in_channels,
      .a_row_stride = conv.window.output_pixels() * conv.out_channels,
      .b_tap_stride = conv.in_channels,
      .b_depth_stride = conv.window.taps() * conv.in_channels,
      .b_column_stride = 1,
  });
}

}  // namespace traind::cpu
