#include "engine/backends/reference/error_bounds.h"

#include <cmath>
#include <limits>

#include "engine/ops/attention.h"
#include "engine/ops/convolution.h"
#include "engine/ops/gather.h"

namespace traind::reference {
namespace {

// Rounding the transforms of F(2x2, 3x3) gives an rms error of about 1.2 roundings of the root of the sum of the terms'
// squares. Larger tiles give more, and the tuner admits up to this.
constexpr double kWinogradRoundings = 16;

template <typename Function>
Arrays mapped(Arrays arrays, Function function) {
  for (Array& array : arrays) std::ranges::transform(array, array.begin(), function);
  return arrays;
}

bool may_use_winograd(const Launch& launch) {
  const auto* conv = std::any_cast<Convolution>(&launch.attributes);
  const auto is_dense = [](const WindowAxis& axis) { return axis.stride == 1 && axis.dilation == 1; };
  return conv != nullptr && conv->window.taps() > 1 && std::ranges::all_of(conv->window.axes, is_dense);
}

Arrays errors_before_stores(const Launch& launch, const Arrays& inputs, const Arrays& exact, Rounding rounding,
                            const Arrays& input_errors) {
  if (launch.op == &kFused) return fused_errors(launch, inputs, input_errors);
  const DType inside = rounding == Rounding::kAlsoInside ? launch.outputs[0].dtype : DType::kF32;
  if (launch.op == &kAttention) return attention_errors(launch, inputs, exact[1], inside);
  if (launch.op == &kAttentionGradient || launch.op == &kAttentionBiasGradient) {
    return attention_gradient_errors(launch, inputs, inside);
  }
  if (launch.op == &kGather) return zeros_like(launch.outputs);
  if (launch.op == &kGatherGradient) {
    return mapped(compute(launch, {magnitudes(inputs)[0], inputs[1]}), [](double sum) { return kSumError * sum; });
  }

  // Each other op sums its inputs or their products, so on their magnitudes it sums its terms' magnitudes.
  Arrays errors = mapped(compute(launch, magnitudes(inputs)), [](double sum) { return kSumError * sum; });
  for (size_t input = 0; input < input_errors.size(); ++input) {
    Arrays factors = magnitudes(inputs);
    factors[input] = input_errors[input];
    std::ranges::transform(errors[0], compute(launch, factors).front(), errors[0].begin(), std::plus{});
  }
  if (rounding == Rounding::kAlsoInside && may_use_winograd(launch)) {
    const Array squares = compute(launch, mapped(inputs, [](double x) { return x * x; })).front();
    for (size_t i = 0; i < squares.size(); ++i) {
      errors[0][i] += kWinogradRoundings * rounding_error(inside, 1) * std::sqrt(squares[i]);
    }
  }
  return errors;
}

}  // namespace

Arrays magnitudes(Arrays arrays) {
  return mapped(std::move(arrays), [](double x) { return std::abs(x); });
}

double rounding_error(DType dtype, double magnitude) {
  if (!is_float(dtype)) return 0;
  const double power_of_two = std::exp2(std::floor(std::log2(std::abs(magnitude))));
  if (dtype == DType::kF16) return 0x1p-11 * std::max(power_of_two, 0x1p-14);
  // The other types' subnormal numbers may be flushed to zero.
  return (dtype == DType::kBF16 ? 0x1p-8 : 0x1p-24) * power_of_two + std::numeric_limits<float>::min();
}

Arrays error_bounds(const Launch& launch, const Arrays& inputs, const Arrays& exact, Rounding rounding,
                    const Arrays& input_errors) {
  Arrays bounds = errors_before_stores(launch, inputs, exact, rounding, input_errors);
  const int stores = rounding == Rounding::kAlsoInside && launch.flops() > 0 ? 2 : 1;
  for (size_t output = 0; output < bounds.size(); ++output) {
    for (size_t i = 0; double& bound : bounds[output]) {
      bound += stores * rounding_error(launch.outputs[output].dtype, std::abs(exact[output][i++]) + bound);
    }
  }
  return bounds;
}

}  // namespace traind::reference
