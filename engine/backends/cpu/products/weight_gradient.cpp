// A convolution's weight gradient: dweight[out][tap, in] = the sum over samples and pixels of dy[out] * x[tap, in].
//
// The sum goes by chunks of a few pixels of several samples. A chunk of dy is packed once, and serves every panel of
// the weight's columns. A pixel whose taps in a panel are all padding is left out of that panel's product.

#include "engine/backends/cpu/products/convolutions.h"
#include "engine/backends/cpu/products/gemm.h"
#include "engine/backends/cpu/threads.h"
#include "engine/backends/cpu/vector_ops.h"
#include "engine/ops/convolution.h"
#include "engine/tensor/arithmetic.h"

namespace traind::cpu {
namespace {

constexpr int64_t kChunkRows = 256;
constexpr int64_t kPanelFloats = kChunkRows * kPanelWidth;
constexpr int64_t kOutPanels = 4;           // Of dy, packed together: 256 KiB, which stay in L2.
constexpr int64_t kSmallWeights = 1 << 18;  // Up to here, threads share the sum, and each has a whole partial result.

class WeightGradient final : public CpuKernel {
 public:
  explicit WeightGradient(const Convolution& conv)
      : conv_(conv),
        columns_(conv.window.taps() * conv.in_channels),
        weights_(conv.out_channels * columns_),
        chunk_samples_(even_block(conv.batch, kChunkRows)),
        chunk_pixels_(even_block(conv.window.output_pixels(), kChunkRows / chunk_samples_)),
        pixel_chunks_(ceil_div(conv.window.output_pixels(), chunk_pixels_)),
        chunks_(ceil_div(conv.batch, chunk_samples_) * pixel_chunks_),
        out_block_(even_block(ceil_div(conv.out_channels, kPanelWidth), kOutPanels) * kPanelWidth),
        out_blocks_(ceil_div(conv.out_channels, out_block_)) {
    const int64_t shares = parts_for_balance(out_blocks_);
    if (weights_ <= kSmallWeights) {
      sum_shares_ = std::min(shares, chunks_);
    } else {
      column_shares_ = shares;
    }
  }

  int64_t workspace_bytes() const override {
    return (thread_count() * scratch_floats() + (sum_shares_ - 1) * weights_) * size_of(DType::kF32);
  }

  void run(const Addresses& addresses) override {
    for_each_task(out_blocks_ * sum_shares_ * column_shares_,
                  [&](int64_t task, int thread) { run_task(addresses, task, thread); });
    if (sum_shares_ == 1) return;
    for_each_task(thread_count(), [&](int64_t task, int /*thread*/) {
      const auto [begin, end] = part_of(weights_, thread_count(), task);
      float* total = addresses.output(0) + begin;
      for (int64_t share = 1; share < sum_shares_; ++share) {
        add_(total, total, partial(addresses, share) + begin, nullptr, end - begin);
      }
    });
  }

 private:
  // In a panel, the samples of each pixel are consecutive rows.
  struct Chunk {
    int64_t first_sample;
    int64_t samples;
    Range pixels;
  };

  // The panels of dy, then the one of x.
  int64_t scratch_floats() const { return (out_block_ / kPanelWidth + 1) * kPanelFloats; }

  float* partial(const Addresses& addresses, int64_t share) const {
    if (share == 0) return addresses.output(0);
    return reinterpret_cast<float*>(addresses.workspace) + thread_count() * scratch_floats() + (share - 1) * weights_;
  }

  Chunk chunk_at(int64_t index) const {
    const int64_t sample = index / pixel_chunks_ * chunk_samples_;
    const int64_t pixel = index % pixel_chunks_ * chunk_pixels_;
    return {sample,
            std::min(chunk_samples_, conv_.batch - sample),
            {pixel, std::min(pixel + chunk_pixels_, conv_.window.output_pixels())}};
  }

  void run_task(const Addresses& addresses, int64_t task, int thread) const {
    const int64_t first_out = task % out_blocks_ * out_block_;
    const Range outs{first_out, std::min(first_out + out_block_, conv_.out_channels)};
    const int64_t share = task / out_blocks_;
    const Range chunks = part_of(chunks_, sum_shares_, share % sum_shares_);
    float* result = partial(addresses, share % sum_shares_);
    float* dy_panels = reinterpret_cast<float*>(addresses.workspace) + thread * scratch_floats();
    float* x_panel = dy_panels + scratch_floats() - kPanelFloats;
    std::array<Segment, kChunkRows> segments;

    for (int64_t index = chunks.begin; index < chunks.end; ++index) {
      const Chunk chunk = chunk_at(index);
      pack_dy(addresses.input(1), chunk, outs, dy_panels);
      // Shares take panels in turn, since a run of panels could be all padding.
      for (int64_t column = share % column_shares_ * kPanelWidth; column < columns_;
           column += column_shares_ * kPanelWidth) {
        const Range columns{column, std::min(column + kPanelWidth, columns_)};
        SegmentList list(segments.data(), kPanelWidth);
        pack_x(addresses.input(0), chunk, columns, x_panel, list);
        if (list.segments().empty() && index > chunks.begin) continue;
        multiply({.a = dy_panels,
                  .a_row_stride = 1,
                  .a_depth_stride = kPanelWidth,
                  .panel = x_panel,
                  .segments = list.segments(),
                  .c = result + outs.begin * columns_ + column,
                  .c_row_stride = columns_,
                  .rows = outs.end - outs.begin,
                  .columns = columns.end - column,
                  .accumulate = index > chunks.begin});
      }
    }
  }

  // Cuts a product whose rows span several panels of dy into tiles.
  void multiply(const TileProduct& whole) const {
    TileProduct tile = whole;
    for (int64_t top = 0; top < whole.rows; top += kPanelWidth) {
      const int64_t height = std::min(kPanelWidth, whole.rows - top);
      const int64_t tiles = ceil_div(height, kTileRows);
      for (int64_t index = 0; index < tiles; ++index) {
        const auto [begin, end] = part_of(height, tiles, index);
        tile.a = whole.a + top / kPanelWidth * kPanelFloats + begin;
        tile.c = whole.c + (top + begin) * columns_;
        tile.rows = end - begin;
        gemm_.multiply(tile);
      }
    }
  }

  void pack_dy(const float* dy, const Chunk& chunk, Range outs, float* panels) const {
    const int64_t sample_stride = conv_.window.output_pixels() * conv_.out_channels;
    for (int64_t pixel = chunk.pixels.begin; pixel < chunk.pixels.end; ++pixel) {
      const float* from = dy + chunk.first_sample * sample_stride + pixel * conv_.out_channels;
      float* to = panels + (pixel - chunk.pixels.begin) * chunk.samples * kPanelWidth;
      for (int64_t out = outs.begin; out < outs.end; out += kPanelWidth, to += kPanelFloats) {
        gemm_.pack(from + out, sample_stride, 1, chunk.samples, std::min(kPanelWidth, outs.end - out), to);
      }
    }
  }

  // Packs what the chunk's windows hold for `columns`, and lists the rows that it has filled.
  void pack_x(const float* x, const Chunk& chunk, Range columns, float* panel, SegmentList& filled) const {
    const int64_t channels = conv_.in_channels;
    const int64_t sample_stride = conv_.window.input_pixels() * channels;
    for (int64_t pixel = chunk.pixels.begin; pixel < chunk.pixels.end; ++pixel) {
      // Neighbouring taps are neighbours in x too, which matters when there are few channels.
      std::array<Segment, kPanelWidth> memory;
      SegmentList runs(memory.data(), 1);
      int64_t covered = 0;
      conv_.window.for_each_source(pixel, [&](int64_t tap, int64_t source) {
        const int64_t begin = std::max(tap * channels, columns.begin);
        const int64_t length = std::min((tap + 1) * channels, columns.end) - begin;
        if (length <= 0) return;
        runs.add({(source - tap) * channels + begin, begin - columns.begin, length});
        covered += length;
      });
      if (covered == 0) continue;

      const int64_t row = (pixel - chunk.pixels.begin) * chunk.samples;
      float* to = panel + row * kPanelWidth;
      if (covered < columns.end - columns.begin) std::fill_n(to, chunk.samples * kPanelWidth, 0.0F);
      for (const auto& [offset, column, length] : runs.segments()) {
        gemm_.pack(x + chunk.first_sample * sample_stride + offset, sample_stride, 1, chunk.samples, length,
                   to + column);
      }
      filled.add({row * kPanelWidth, row, chunk.samples});
    }
  }

  Gemm gemm_ = gemm();
  MapFunction add_ = vector_ops().map(ScalarOp::kAdd);
  Convolution conv_;
  int64_t columns_;
  int64_t weights_;
  int64_t chunk_samples_;
  int64_t chunk_pixels_;
  int64_t pixel_chunks_;
  int64_t chunks_;
  int64_t out_block_;
  int64_t out_blocks_;
  int64_t sum_shares_ = 1;  // At most one of these two is above 1.
  int64_t column_shares_ = 1;
};

}  // namespace

KernelPtr make_gemm_conv_weight_gradient(const Launch& launch) {
  return std::make_unique<WeightGradient>(launch.get<Convolution>().flattened());
}

}  // namespace traind::cpu
