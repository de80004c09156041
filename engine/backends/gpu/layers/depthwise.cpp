#include "embedded/depthwise.h"

#include <bit>

#include "embedded/depthwise_weight_gradient.h"
#include "embedded/strips.h"
#include "engine/backends/gpu/layers/families.h"
#include "engine/backends/gpu/layers/source.h"
#include "engine/backends/gpu/occupancy.h"
#include "engine/ops/convolution.h"
#include "engine/tensor/arithmetic.h"

namespace traind::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kStrip = 4;
constexpr int64_t kSharedBytes = 32 << 10;

// The kernels unroll a row of taps, and keep the weights in shared memory.
constexpr int64_t kMostTaps = 1024;
constexpr int64_t kMostTapsInAxis = 32;
constexpr int64_t kLongestReach = 128;
constexpr int64_t kLongestStride = 8;

// How a pass is cut up. See kernels/strips.cuh.
class Strips {
 public:
  explicit Strips(const Launch& launch)
      : conv_(launch.get<Convolution>()), is_backward_(launch.op == &kConvInputGradient) {
    const WindowAxis& width = conv_.window.axes[2];
    length_ = is_backward_ ? round_up(kStrip, width.stride) : kStrip;

    // Wide kernels and long strips take fewer channels, to stay in registers.
    const View& weight = launch.op == &kConvWeightGradient ? launch.outputs[0] : launch.inputs[1];
    const int64_t room = std::bit_floor<uint64_t>(72 / (width.kernel + length_));
    vector_ = std::min<int64_t>(channel_vector(launch, conv_.in_channels, &weight), room);

    // A block covers up to 128 bytes of each pixel.
    const int64_t bytes = vector_ * size_of(weight.dtype);
    most_packs_ = std::min({128 / bytes, kSharedBytes / (conv_.window.taps() * bytes), kThreads / height()});
    packs_ = even_block(conv_.in_channels / vector_, most_packs_);
  }

  int64_t packs() const { return packs_; }
  int64_t height() const { return conv_.window.axes[1].kernel; }
  int64_t channel_blocks() const { return ceil_div(conv_.in_channels, packs_ * vector_); }

  int64_t count() const { return conv_.batch * volume(starts()); }

  // A thread has its sums, a strip of dy and the pixels of x that the strip reads.
  int64_t weight_gradient_registers(DType dtype) const {
    constexpr int64_t kForAddresses = 16;
    const WindowAxis& width = conv_.window.axes[2];
    const int64_t pixels = length_ + (length_ - 1) * width.stride + width.kernel;
    return kForAddresses + width.kernel * vector_ + pixels * ceil_div(vector_ * size_of(dtype), 4);
  }

  Source source(const Launch& launch) const {
    const Window& window = conv_.window;
    const int64_t sign = is_backward_ ? -1 : 1;
    Source source(launch);
    source.image("covered", window.rank, covered()).image("starts", window.rank, starts());
    source.box("Taps", box_of(window, &WindowAxis::kernel));
    source.image("source", window.rank, box_of(window, is_backward_ ? &WindowAxis::output : &WindowAxis::input));
    source.box(is_backward_ ? "Divisor" : "Scale", box_of(window, &WindowAxis::stride));
    source.box(is_backward_ ? "Scale" : "Divisor", {1, 1, 1});
    source.box("TapScale", box_of(window, [&](const WindowAxis& a) { return sign * a.dilation; }));
    source.box("Shift", box_of(window, [&](const WindowAxis& a) { return -sign * a.padding; }));
    source.index("strips", count()).index("channels", conv_.in_channels);
    source.radix("packs", packs_).radix("channel_blocks", channel_blocks());
    source.number("kStrip", length_)
        .number("kVector", vector_)
        .number("kMostPacks", most_packs_)
        .number("kThreads", kThreads);
    return source.code(embedded::strips);
  }

 private:
  Box covered() const { return box_of(conv_.window, is_backward_ ? &WindowAxis::input : &WindowAxis::output); }

  Box starts() const {
    const auto [z, y, x] = covered();
    return {z, y, ceil_div(x, length_)};
  }

  Convolution conv_;
  bool is_backward_;
  int64_t length_;
  int64_t vector_;
  int64_t most_packs_;
  int64_t packs_;
};

// How many blocks share the strips: enough for `per_multiprocessor`, counting the `others` for channels and planes.
int64_t strip_blocks(int64_t most, int64_t others, int64_t per_multiprocessor, const DeviceInfo& device) {
  return std::clamp<int64_t>(per_multiprocessor * device.multiprocessors / others, 1, most);
}

Recipe weight_gradient_recipe(const Launch& launch, const DeviceInfo& device) {
  const Strips strips(launch);
  const int64_t teams = kThreads / (strips.packs() * strips.height());
  const int64_t blocks = strips.channel_blocks() * launch.get<Convolution>().window.axes[0].kernel;
  const int64_t resident = resident_blocks(kThreads, strips.weight_gradient_registers(launch.inputs[0].dtype));
  // A team takes at least 4 strips, to pay for adding up the teams.
  const int64_t splits = strip_blocks(ceil_div(strips.count(), 4 * teams), blocks, resident, device);
  const SplitResult result(launch, splits);
  Source source = strips.source(launch);
  source.index("teams", teams).index("strip_step", splits * teams).number("kResidentBlocks", resident);
  source.type("Sum", result.type()).code(embedded::depthwise_weight_gradient);
  return result.recipe(source, blocks, kThreads);
}

}  // namespace

bool is_depthwise(const Launch& launch) {
  const auto* conv = std::any_cast<Convolution>(&launch.attributes);
  if (!conv || conv->groups != conv->in_channels || conv->groups != conv->out_channels) return false;
  return conv->window.taps() <= kMostTaps && std::ranges::all_of(conv->window.axes, [](const WindowAxis& a) {
           return a.kernel <= kMostTapsInAxis && a.kernel * a.dilation <= kLongestReach && a.stride <= kLongestStride;
         });
}

Recipe depthwise_recipe(const Launch& launch, const DeviceInfo& device) {
  if (launch.op == &kConvWeightGradient) return weight_gradient_recipe(launch, device);
  const Strips strips(launch);
  const int64_t teams = kThreads / strips.packs();
  const int64_t blocks = strip_blocks(ceil_div(strips.count(), teams), strips.channel_blocks(), 16, device);
  Source source = strips.source(launch);
  source.index("teams", teams).index("strip_step", blocks * teams).code(embedded::depthwise);
  return {{source.dispatch(blocks * strips.channel_blocks(), kThreads, {input(0), input(1), output(0)})}};
}

}  // namespace traind::gpu
