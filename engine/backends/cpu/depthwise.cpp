#include "engine/backends/cpu/depthwise_strips.h"
#include "engine/backends/cpu/kernels.h"
#include "engine/backends/cpu/threads.h"
#include "engine/ops/convolution.h"
#include "engine/tensor/arithmetic.h"

namespace traind::cpu {
namespace {

constexpr int64_t kMaxWindowRows = 49;
constexpr int64_t kMaxSpan = 17;  // The span of the widest strip, at 5 taps and a stride of 2.
constexpr int64_t kLeastProductsForThread = 100'000;
// With fewer pixels, a part's private sums cost more than better load balance gains.
constexpr int64_t kAmplePixelsForTap = 16;

// Adjacent strips of one width along a row. A strip that touches the padding is a run of its own.
struct Run {
  StripKernel kernel;
  int64_t count;
  int64_t first_pixel;
  int64_t first_source;
  int64_t span;
  int64_t first_tap;
};

// What all three passes share: they walk the rows of y, or of dx, and cut each into the same runs of strips.
class DepthwiseKernel : public CpuKernel {
 public:
  explicit DepthwiseKernel(const Launch& launch)
      : conv_(launch.get<Convolution>()),
        backwards_(launch.op == &kConvInputGradient),
        pixel_side_(backwards_ ? &WindowAxis::input : &WindowAxis::output),
        source_side_(backwards_ ? &WindowAxis::output : &WindowAxis::input) {}

  // Along a row, the input gradient is a convolution for each phase of the stride, over that phase's taps reversed.
  void prepare() override {
    const WindowAxis& width = conv_.window.axes[2];
    if (!backwards_) return add_runs(width.output, width.kernel, width.stride, {.first_source = -width.padding});
    for (int64_t phase = 0; phase < std::min(width.stride, width.input); ++phase) {
      const int64_t least_tap = (phase + width.padding) % width.stride;
      const int64_t taps = ceil_div(width.kernel - least_tap, width.stride);
      const int64_t tap = least_tap + (taps - 1) * width.stride;
      add_runs(ceil_div(width.input - phase, width.stride), taps, 1,
               {.first_pixel = phase, .first_source = (phase + width.padding - tap) / width.stride, .first_tap = tap});
    }
  }

 protected:
  int64_t channels() const { return conv_.in_channels; }
  int64_t strips_per_row() const { return strips_per_row_; }
  int64_t row_count() const { return conv_.batch * extent(0, pixel_side_) * extent(1, pixel_side_); }
  int64_t packed_floats() const { return round_up(channels(), kernels_.lanes) * conv_.window.taps(); }

  int64_t part_count() const {
    const int64_t weights = channels() * conv_.window.taps();
    const int64_t ample = weights * conv_.window.taps() * kAmplePixelsForTap;
    return std::min(tasks_for(conv_.output_shape().count() * conv_.window.taps(), kLeastProductsForThread, ample),
                    row_count());
  }

  // The workspace is a pixel of zeros, then arrays of packed weights.
  int64_t workspace_with(int64_t arrays) const { return packed_offset(arrays) * size_of(DType::kF32); }
  float* packed(const Addresses& addresses, int64_t array) const { return zeros(addresses) + packed_offset(array); }
  static float* zeros(const Addresses& addresses) { return reinterpret_cast<float*>(addresses.workspace); }

  // Calls visit(position in the weights, position in packed weights).
  template <typename Visit>
  void for_each_weight(Visit visit) const {
    const int64_t lanes = kernels_.lanes;
    const int64_t taps = conv_.window.taps();
    for (int64_t first = 0; first < channels(); first += lanes) {
      const int64_t channel = std::min(first, channels() - lanes);
      for (int64_t lane = 0; lane < lanes; ++lane) {
        for (int64_t tap = 0; tap < taps; ++tap)
          visit((channel + lane) * taps + tap, first * taps + tap * lanes + lane);
      }
    }
  }

  struct Operands {
    const float* sources;
    const float* zeros;
    float* pixels;
    float* weights;
  };

  void run_row(int64_t row, const Operands& operands, void (*StripKernel::*pass)(Strips&)) const {
    const auto& [depth, height, width] = conv_.window.axes;
    const int64_t source_row_floats = width.*source_side_ * channels();
    const int64_t pixel_row_floats = width.*pixel_side_ * channels();
    const int64_t y = row % height.*pixel_side_;
    const int64_t z = row / height.*pixel_side_ % depth.*pixel_side_;
    const int64_t sample = row / height.*pixel_side_ / depth.*pixel_side_;

    const auto link = backwards_ ? &WindowAxis::reader : &WindowAxis::source;
    std::array<const float*, kMaxWindowRows> rows;
    std::array<int64_t, kMaxWindowRows> row_starts;
    int64_t count = 0;
    const float* last_row = operands.sources;
    for (int64_t i = 0; i < depth.kernel; ++i) {
      const int64_t source_z = (depth.*link)(z, i);
      for (int64_t j = 0; source_z >= 0 && j < height.kernel; ++j) {
        const int64_t source_y = (height.*link)(y, j);
        if (source_y < 0) continue;
        const int64_t source_row = (sample * depth.*source_side_ + source_z) * height.*source_side_ + source_y;
        rows[count] = operands.sources + source_row * source_row_floats;
        last_row = std::max(last_row, rows[count]);
        row_starts[count++] = (i * height.kernel + j) * width.kernel * kernels_.lanes;
      }
    }
    // Below the image's last row lies the next image, whose first windows need several rows at once.
    const int64_t rows_ahead =
        1 + std::max<int64_t>(0, y + 1 + height.kernel / 2 / height.stride - height.*pixel_side_);

    std::array<const float*, kMaxWindowRows * kMaxSpan> sources;
    float* pixels = operands.pixels + row * pixel_row_floats;
    const int64_t vectors = strips_per_row_ * ceil_div(channels(), kernels_.lanes);
    Strips strips{
        .channels = channels(),
        .sources = sources.data(),
        .rows = count,
        .pixel_stride = pixel_step() * channels(),
        .vector_stride = conv_.window.taps() * kernels_.lanes,
        .row_starts = row_starts.data(),
        .tap_stride = (backwards_ ? -width.stride : 1) * kernels_.lanes,
        .next_sources = {last_row + rows_ahead * source_row_floats,
                         ceil_div((backwards_ ? 1 : height.stride) * source_row_floats, vectors)},
        .next_pixels = {pixels + pixel_row_floats, ceil_div(pixel_row_floats, vectors)},
    };
    for (const Run& run : runs_) {
      for (int64_t at = 0; at < run.span; ++at) {
        const int64_t x = run.first_source + at;
        const bool is_inside = x >= 0 && x < width.*source_side_;
        for (int64_t i = 0; i < count; ++i) {
          sources[i * run.span + at] = is_inside ? rows[i] + x * channels() : operands.zeros;
        }
      }
      strips.count = run.count;
      strips.pixels = pixels + run.first_pixel * channels();
      strips.weights = operands.weights + run.first_tap * kernels_.lanes;
      (run.kernel.*pass)(strips);
    }
  }

 private:
  using Side = int64_t WindowAxis::*;

  int64_t extent(int axis, Side side) const { return conv_.window.axes[axis].*side; }
  int64_t pixel_step() const { return backwards_ ? conv_.window.axes[2].stride : 1; }

  int64_t packed_offset(int64_t array) const {
    return round_up(channels(), kLineFloats) + array * round_up(packed_floats(), kLineFloats);
  }

  void add_runs(int64_t pixels, int64_t taps, int64_t step, Run next) {
    for (const int width : kStripWidths) {
      next.kernel = kernels_.find(taps, step, width);
      next.span = (width - 1) * step + taps;
      next.count = 1;
      for (bool can_extend = false; pixels >= width; pixels -= width, ++strips_per_row_) {
        const bool is_padded = next.first_source < 0 || next.first_source + next.span > extent(2, source_side_);
        if (can_extend && !is_padded) {
          ++runs_.back().count;
        } else {
          runs_.push_back(next);
        }
        can_extend = !is_padded;
        next.first_pixel += width * pixel_step();
        next.first_source += width * step;
      }
    }
  }

  Convolution conv_;
  bool backwards_;
  Side pixel_side_;
  Side source_side_;
  StripKernels kernels_ = strip_kernels();
  std::vector<Run> runs_;
  int64_t strips_per_row_ = 0;
};

// The forward pass or the input gradient.
class DepthwiseConvolution final : public DepthwiseKernel {
 public:
  using DepthwiseKernel::DepthwiseKernel;

  int64_t workspace_bytes() const override { return workspace_with(1); }

  void run(const Addresses& addresses) override {
    const Operands operands{addresses.input(0), zeros(addresses), addresses.output(0), packed(addresses, 0)};
    const float* weights = addresses.input(1);
    std::fill_n(zeros(addresses), channels(), 0.0F);
    for_each_weight([&](int64_t plain, int64_t at) { operands.weights[at] = weights[plain]; });
    for_each_task(
        row_count(), [&](int64_t row, int /*thread*/) { run_row(row, operands, &StripKernel::convolve); },
        part_count() > 1);
  }
};

// Each part of the rows has sums of its own, which are added in order.
class DepthwiseWeightGradient final : public DepthwiseKernel {
 public:
  using DepthwiseKernel::DepthwiseKernel;

  int64_t workspace_bytes() const override { return workspace_with(2 * part_count()); }

  void run(const Addresses& addresses) override {
    std::fill_n(zeros(addresses), channels(), 0.0F);
    for_each_task(part_count(), [&](int64_t part, int /*thread*/) { sum_part(addresses, part); });
    float* total = packed(addresses, 0);
    for (int64_t part = 1; part < part_count(); ++part) add(packed(addresses, 2 * part), total);
    float* result = addresses.output(0);
    for_each_weight([&](int64_t plain, int64_t at) { result[plain] = total[at]; });
  }

 private:
  void add(const float* terms, float* total) const {
    std::transform(terms, terms + packed_floats(), total, total, std::plus());
  }

  // Summing in two levels keeps the rounding error of a large batch small.
  void sum_part(const Addresses& addresses, int64_t part) const {
    constexpr int64_t kStripsPerBlock = 256;
    const int64_t block = ceil_div(kStripsPerBlock, strips_per_row());
    const auto [begin, end] = part_of(row_count(), part_count(), part);
    for (int64_t first = begin; first < end; first += block) {
      float* sums = packed(addresses, 2 * part + (first == begin ? 0 : 1));
      std::fill_n(sums, packed_floats(), 0.0F);
      const Operands operands{addresses.input(0), zeros(addresses), const_cast<float*>(addresses.input(1)), sums};
      for (int64_t row = first; row < std::min(first + block, end); ++row) {
        run_row(row, operands, &StripKernel::correlate);
      }
      if (first != begin) add(sums, packed(addresses, 2 * part));
    }
  }
};

}  // namespace

KernelPtr make_depthwise(const Launch& launch) {
  const auto& conv = launch.get<Convolution>();
  const auto& [depth, height, width] = conv.window.axes;
  const StripKernels kernels = strip_kernels();
  if (conv.groups != conv.in_channels || conv.groups != conv.out_channels || conv.groups < kernels.lanes ||
      width.dilation != 1 || depth.kernel * height.kernel > kMaxWindowRows ||
      kernels.find(width.kernel, width.stride, 1).correlate == nullptr) {
    return nullptr;
  }
  if (launch.op == &kConvWeightGradient) return std::make_unique<DepthwiseWeightGradient>(launch);
  return std::make_unique<DepthwiseConvolution>(launch);
}

}  // namespace traind::cpu
