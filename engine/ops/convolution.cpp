#include "engine/ops/convolution.h"

#include "base/error.h"
#include "engine/ops/elementwise.h"

namespace traind {
namespace {

const Convolution& geometry(const std::any& attributes) { return std::any_cast<const Convolution&>(attributes); }

template <auto First, auto Second, auto Result>
Types infer_pass(const Types& inputs, const std::any& attributes) {
  const Convolution& conv = geometry(attributes);
  if (inputs[0].shape != (conv.*First)() || inputs[1].shape != (conv.*Second)()) {
    refuse("expected {} and {}", to_string((conv.*First)()), to_string((conv.*Second)()));
  }
  return {{common_float_type(inputs), (conv.*Result)()}};
}

double conv_flops(const Types& /*inputs*/, const std::any& attributes) {
  const Convolution& conv = geometry(attributes);
  return 2.0 * static_cast<double>(conv.batch * conv.window.output_pixels()) *
         static_cast<double>(conv.weight_shape().count());
}

std::string describe_conv(const std::any& attributes) {
  return fmt::format("{}, groups {}", to_string(geometry(attributes).window), geometry(attributes).groups);
}

// The three passes are the partial derivatives of one trilinear form, so each one's gradients are the other two. The
// weight gradient comes first, so that the saved activation can be freed before the input gradient is allocated.
Values conv_gradient(const Application& op, const Values& dy) {
  const Value dweight = apply(kConvWeightGradient, {op.inputs[0], dy[0]}, op.attributes);
  return {apply(kConvInputGradient, {dy[0], op.inputs[1]}, op.attributes), dweight};
}

Values input_pass_gradient(const Application& op, const Values& dx) {
  const Value dweight = apply(kConvWeightGradient, {dx[0], op.inputs[0]}, op.attributes);
  return {apply(kConv, {dx[0], op.inputs[1]}, op.attributes), dweight};
}

Values weight_pass_gradient(const Application& op, const Values& dweight) {
  return {apply(kConvInputGradient, {op.inputs[1], dweight[0]}, op.attributes),
          apply(kConv, {op.inputs[0], dweight[0]}, op.attributes)};
}

Dims kernel_of(const Shape& filter) { return Dims(std::span(filter.begin() + 1, filter.end() - 1)); }

constexpr OpDef pass(std::string_view name, decltype(OpDef::infer) infer, decltype(OpDef::gradient) gradient) {
  return {.name = name,
          .kind = OpKind::kKernel,
          .infer = infer,
          .gradient = gradient,
          .flops = conv_flops,
          .describe = describe_conv};
}

constexpr auto kX = &Convolution::input_shape;
constexpr auto kWeight = &Convolution::weight_shape;
constexpr auto kY = &Convolution::output_shape;

}  // namespace

const OpDef kConv = pass("conv", infer_pass<kX, kWeight, kY>, conv_gradient);
const OpDef kConvInputGradient = pass("conv_input_gradient", infer_pass<kY, kWeight, kX>, input_pass_gradient);
const OpDef kConvWeightGradient = pass("conv_weight_gradient", infer_pass<kX, kY, kWeight>, weight_pass_gradient);

Value conv(Value x, Value weight, const ConvOptions& options) {
  const Shape& input = x.shape();
  const Shape& filter = weight.shape();
  if (input.rank() < 3 || filter.rank() != input.rank() || filter.back() * options.groups != input.back() ||
      filter[0] % options.groups != 0) {
    refuse("conv: a weight of {} in {} groups does not fit an input of {}", to_string(filter), options.groups,
           to_string(input));
  }
  const Window window = Window::over(input, kernel_of(filter), options.stride, options.padding, options.dilation);
  return apply(kConv, {x, weight}, Convolution{window, input[0], input.back(), filter[0], options.groups});
}

Value upsampling_conv(Value x, Value weight) {
  const Shape& filter = weight.shape();
  Shape result = x.shape();
  if (result.rank() < 3 || filter.rank() != result.rank() || filter[0] != result.back()) {
    refuse("upsampling_conv: a weight of {} does not fit an input of {}", to_string(filter), to_string(result));
  }
  for (int axis = 1; axis < result.rank() - 1; ++axis) result[axis] *= filter[axis];
  const Window window = Window::over(result, kernel_of(filter), kernel_of(filter), 0, 1);
  return apply(kConvInputGradient, {x, weight}, Convolution{window, result[0], filter.back(), filter[0], 1});
}

}  // namespace traind
