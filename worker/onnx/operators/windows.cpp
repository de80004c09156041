// Convolution and pooling, which run channels-last.

#include <limits>

#include "base/error.h"
#include "engine/nn/lora.h"
#include "engine/ops/convolution.h"
#include "engine/ops/pooling.h"
#include "engine/ops/view.h"
#include "engine/tensor/arithmetic.h"
#include "worker/onnx/operators/operators.h"

namespace traind::onnx {
namespace {

// Keeps the arithmetic on sizes far from overflow.
constexpr int64_t kLargestSetting = 1 << 24;
// With at most this many channels, and patches at least as wide, a matrix product beats a convolution.
constexpr int64_t kFewChannels = 4;

// How a window slides along one spatial axis. ONNX's pads may differ at the two ends.
struct Slide {
  int64_t input;
  int64_t kernel;
  int64_t stride;
  int64_t dilation;
  int64_t before;
  int64_t after;

  int64_t span() const { return (kernel - 1) * dilation + 1; }
  int64_t outputs(int64_t padding) const {
    return input + padding < span() ? 0 : (input + padding - span()) / stride + 1;
  }
  int64_t outputs() const { return outputs(before + after); }

  void spread(int64_t total, bool more_after) {
    before = more_after ? total >> 1 : total - (total >> 1);
    after = total - before;
  }
};

using Slides = std::vector<Slide>;

Dims along(const Slides& slides, int64_t Slide::* field) {
  Dims values;
  for (const Slide& slide : slides) values.push_back(slide.*field);
  return values;
}

Slides slides_of(const Call& call, const Integers& kernel) {
  const Tensor& x = call.input(0);
  const size_t axes = kernel.size();
  if (axes < 1 || axes > 3 || std::cmp_not_equal(x.rank(), axes + 2)) refuse("it must have 1 to 3 spatial axes");
  const Integers strides = call.integers("strides", Integers(axes, 1));
  const Integers dilations = call.integers("dilations", Integers(axes, 1));
  const Integers pads = call.integers("pads", Integers(2 * axes, 0));
  Slides slides;
  for (size_t axis = 0; axis < axes; ++axis) {
    const Slide& slide = slides.emplace_back(
        Slide{x.shape()[axis + 2], kernel[axis], strides[axis], dilations[axis], pads[axis], pads[axis + axes]});
    if (std::min({slide.kernel, slide.stride, slide.dilation, slide.before + 1, slide.after + 1}) < 1 ||
        std::max({slide.kernel, slide.stride, slide.dilation, slide.before, slide.after}) > kLargestSetting) {
      refuse("its kernel, strides, dilations or pads are out of range");
    }
  }
  return slides;
}

bool keeps_size(const Call& call) { return call.text("auto_pad", "").starts_with("SAME"); }
bool pads_more_after(const Call& call) { return call.text("auto_pad", "") == "SAME_UPPER"; }

Slides padded_slides_of(const Call& call, const Integers& kernel) {
  Slides slides = slides_of(call, kernel);
  for (Slide& slide : slides) {
    const int64_t needed = (ceil_div(slide.input, slide.stride) - 1) * slide.stride + slide.span() - slide.input;
    if (keeps_size(call)) slide.spread(std::max<int64_t>(needed, 0), pads_more_after(call));
  }
  return slides;
}

// Our kernels pad both ends alike, and a pool by at most half its window. This pads `x` with the rest, and leaves the
// kernel's padding in `before`.
Value evenly_padded(const Call& call, Tensor x, Slides& slides, double fill, bool is_pool) {
  for (int axis = 2; Slide& slide : slides) {
    if (slide.outputs(2 * slide.before) == slide.outputs()) slide.after = slide.before;
    const int64_t even = std::min({slide.before, slide.after, is_pool ? slide.kernel / 2 : kLargestSetting});
    x = call.emit().pad(x, axis++, slide.before - even, slide.after - even, Tensor::scalar(fill));
    slide.before = even;
  }
  return call.emit().value(x, channels_last(x.rank()));
}

Integers kernel_of(const Tensor& weight) { return {weight.shape().begin() + weight.axis(2), weight.shape().end()}; }

int64_t groups_of(const Call& call) {
  const int64_t groups = call.integer("group", 1);
  if (groups < 1 || groups > kLargestSetting) refuse("it cannot have {} groups", groups);
  return groups;
}

Tensors with_bias(const Call& call, const Tensor& y) {
  if (!call.has(2)) return {y};
  Shape channels = Shape::filled(y.rank() - 1, 1);
  channels[0] = y.shape()[1];
  return {call.emit().add(y, call.input(2).reshaped(channels))};
}

bool cuts_patches(const Slides& slides, const Shape& input, const Shape& filter) {
  const auto tiles = [](const Slide& slide) {
    return slide.kernel >= kFewChannels && slide.span() == slide.kernel && slide.stride == slide.kernel &&
           slide.before + slide.after == 0 && slide.input % slide.kernel == 0;
  };
  return slides.size() == 2 && input[1] <= kFewChannels && filter[1] == input[1] && std::ranges::all_of(slides, tiles);
}

Tensor embed_patches(Network& network, Value x, Value weight) {
  const Shape& filter = weight.shape();
  const int64_t depth = filter.count() / filter[0];
  const Shape shape{x.shape()[0], filter[0], x.shape()[1] / filter[1], x.shape()[2] / filter[2]};
  const Value patches =
      permute(reshape(x, {shape[0] * shape[2], filter[1], shape[3], depth / filter[1]}), {0, 2, 1, 3});
  const Value rows = reshape(patches, {x.shape().count() / depth, depth});
  const Value matrix = transpose(reshape(weight, {filter[0], depth}));
  return Tensor::computed(adapted_matmul(network, rows, matrix), shape, channels_last(4));
}

Tensors convolve(const Call& call) {
  Slides slides = padded_slides_of(call, kernel_of(call.input(1)));
  const bool is_embedding = groups_of(call) == 1 && cuts_patches(slides, call.input(0).shape(), call.input(1).shape());
  const Dims order = channels_last(call.input(0).rank());
  const Value x = evenly_padded(call, call.input(0), slides, 0, false);
  const Value weight = call.emit().value(call.input(1), order);
  if (is_embedding) return with_bias(call, embed_patches(call.emit().network(), x, weight));
  const ConvOptions options{along(slides, &Slide::stride), along(slides, &Slide::before),
                            along(slides, &Slide::dilation), groups_of(call)};
  return with_bias(call, Tensor::stored_as(adapted_conv(call.emit().network(), x, weight, options), order));
}

// A transposed convolution is the input gradient of a convolution. Uneven pads are cut from its result.
Tensors convolve_transposed(const Call& call) {
  const Tensor& x = call.input(0);
  const Tensor& weight = call.input(1);
  Slides slides = slides_of(call, kernel_of(weight));
  const Integers extra = call.integers("output_padding", Integers(slides.size(), 0));
  const Integers wanted = call.integers("output_shape", Integers(slides.size(), 0));
  const int64_t groups = groups_of(call);
  if (weight.shape()[0] != x.shape()[1] || x.shape()[1] % groups != 0) refuse("the weight does not fit the input");

  Shape result{x.shape()[0]};
  Dims padding;
  for (size_t axis = 0; axis < slides.size(); ++axis) {
    Slide& slide = slides[axis];
    if (extra[axis] < 0 || std::max(extra[axis], wanted[axis]) > kLargestSetting) refuse("its output is out of range");
    const int64_t whole = (slide.input - 1) * slide.stride + slide.span() + extra[axis];
    const int64_t size = wanted[axis] > 0 ? wanted[axis] : slide.input * slide.stride;
    if (wanted[axis] > 0 || keeps_size(call)) slide.spread(whole - size, pads_more_after(call));
    const int64_t even = std::max<int64_t>(std::min(slide.before, slide.after), 0);
    const int64_t beyond = extra[axis] < slide.stride ? 0 : extra[axis];  // No window reaches this far.
    result.push_back(whole - beyond - 2 * (beyond > 0 ? 0 : even));
    padding.push_back(beyond > 0 ? 0 : even);
    slide.before -= padding.back();
    slide.after -= padding.back() + beyond;
  }
  result.push_back(weight.shape()[1] * groups);
  if (std::ranges::min(result) < 1) refuse("its pads leave nothing");

  const Dims order = channels_last(x.rank());
  const Window window = Window::over(result, along(slides, &Slide::kernel), along(slides, &Slide::stride), padding,
                                     along(slides, &Slide::dilation));
  const Value y = apply(kConvInputGradient, {call.emit().value(x, order), call.emit().value(weight, order)},
                        Convolution{window, result[0], result.back(), x.shape()[1], groups});
  Tensor cut = Tensor::stored_as(y, order);
  for (int axis = 2; const Slide& slide : slides) {
    cut = call.emit().pad(cut, axis++, -slide.before, -slide.after, Tensor::scalar(0));
  }
  return with_bias(call, cut);
}

// With ceil_mode, one more window may hang over the end, if it starts before the padding does.
void round_outputs_up(const Call& call, Slide& slide) {
  const int64_t start = slide.outputs() * slide.stride;
  const bool is_exact = start - slide.stride + slide.span() == slide.before + slide.input + slide.after;
  if (call.integer("ceil_mode", 0) == 1 && !is_exact && start < slide.before + slide.input) {
    slide.after = start + slide.span() - slide.before - slide.input;
  }
}

PoolOptions pool_options(const Slides& slides) {
  return {along(slides, &Slide::kernel), along(slides, &Slide::stride), along(slides, &Slide::before)};
}

// Gathers each window's taps side by side. A tap that falls in the padding repeats another tap.
Tensor without_dilation(const Call& call, const Tensor& x, int axis, Slide& slide) {
  Integers taps(constant_count({slide.outputs(), slide.kernel}));
  for (int64_t index = 0; index < std::ssize(taps); ++index) {
    int64_t& at = taps[index] =
        index / slide.kernel * slide.stride + index % slide.kernel * slide.dilation - slide.before;
    if (at < 0) at += round_up(-at, slide.dilation);
    if (at >= slide.input) at -= round_up(at - slide.input + 1, slide.dilation);
  }
  slide = {std::ssize(taps), slide.kernel, slide.kernel, 1, 0, 0};
  return call.emit().take(x, axis, taps);
}

Tensors pool_maxima(const Call& call) {
  Tensor x = call.input(0);
  Slides slides = padded_slides_of(call, call.attribute("kernel_shape").integers());
  for (int axis = 2; Slide& slide : slides) {
    round_outputs_up(call, slide);
    if (slide.dilation > 1) x = without_dilation(call, x, axis, slide);
    ++axis;
  }
  Value y = evenly_padded(call, x, slides, -std::numeric_limits<double>::infinity(), true);
  if (along(slides, &Slide::kernel).count() <= kMostPoolTaps) {
    return {Tensor::stored_as(max_pool(y, pool_options(slides)), channels_last(x.rank()))};
  }
  for (size_t axis = slides.size(); axis-- > 0;) {
    Slides one(slides.size(), Slide{0, 1, 1, 1, 0, 0});
    one[axis] = slides[axis];
    y = max_pool(y, pool_options(one));
  }
  return {Tensor::stored_as(y, channels_last(x.rank()))};
}

// The kernel divides by all its taps. This returns each output's correction: all taps over the taps that should count.
Tensor recount(const Call& call, Slide& slide, int axes_after) {
  const bool counts_padding = call.integer("count_include_pad", 0) == 1;
  const int64_t first = counts_padding ? 0 : slide.before;
  const int64_t end = slide.before + slide.input + (counts_padding ? slide.after : 0);
  round_outputs_up(call, slide);
  Shape shape = Shape::filled(axes_after + 1, 1);
  shape[0] = slide.outputs();
  Numbers factors(constant_count(shape));
  for (int64_t start = 0; double& factor : factors) {
    factor = 1.0 * slide.kernel / std::max<int64_t>(std::min(start + slide.kernel, end) - std::max(start, first), 1);
    start += slide.stride;
  }
  return Tensor::constant(Element::kFloat, shape, std::move(factors));
}

Tensors pool_averages(const Call& call) {
  Slides slides = padded_slides_of(call, call.attribute("kernel_shape").integers());
  Tensor factors = Tensor::scalar(1);
  for (int axes_after = std::ssize(slides); Slide& slide : slides) {
    if (slide.dilation > 1) refuse("dilation is not supported");
    factors = call.emit().multiply(factors, recount(call, slide, --axes_after));
  }
  const Value x = evenly_padded(call, call.input(0), slides, 0, true);
  const Tensor y = Tensor::stored_as(average_pool(x, pool_options(slides)), channels_last(x.shape().rank()));
  return {call.emit().multiply(y, factors)};
}

}  // namespace

std::vector<Operator> window_operators() {
  return {{"Conv", convolve},
          {"ConvTranspose", convolve_transposed},
          {"MaxPool", pool_maxima},
          {"AveragePool", pool_averages}};
}

}  // namespace traind::onnx
