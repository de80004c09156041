// Resize works along one axis at a time: by repeating or choosing elements, or as a product with a matrix of weights.

#include <cmath>
#include <numeric>

#include "base/error.h"
#include "worker/onnx/operators/operators.h"

namespace traind::onnx {
namespace {

struct Stretch {
  int64_t input;
  int64_t output;
  double scale;
};

// Where an output lies among the inputs.
double source_of(const std::string& mode, const Stretch& stretch, double output) {
  const auto [from, to, scale] = stretch;
  const double centred = (output + 0.5) / scale - 0.5;
  if (mode == "half_pixel") return centred;
  if (mode == "pytorch_half_pixel") return to > 1 ? centred : 0;
  if (mode == "half_pixel_symmetric") return centred + (from - to / scale) / 2;
  if (mode == "align_corners") return to > 1 ? output * (from - 1) / (to - 1) : 0;
  if (mode == "asymmetric") return output / scale;
  if (mode == "tf_half_pixel_for_nn") return (output + 0.5) / scale;
  refuse("the coordinate_transformation_mode {:?} is not supported", mode);
}

Numbers sources_of(const Call& call, const Stretch& stretch) {
  const std::string mode = call.text("coordinate_transformation_mode", "half_pixel");
  Numbers sources(constant_count({stretch.output}));
  for (size_t output = 0; output < sources.size(); ++output) sources[output] = source_of(mode, stretch, output);
  return sources;
}

double rounded(const std::string& mode, double source) {
  constexpr double kSlack = 1e-9;  // Rounding error may put a whole or half quotient just beside its value.
  if (mode == "floor") return std::floor(source + kSlack);
  if (mode == "ceil") return std::ceil(source - kSlack);
  return mode == "round_prefer_ceil" ? std::floor(source + 0.5 + kSlack) : std::ceil(source - 0.5 - kSlack);
}

Tensor choose_nearest(const Call& call, const Tensor& x, int axis, const Stretch& stretch) {
  const std::string mode = call.text("nearest_mode", "round_prefer_floor");
  const int64_t each = stretch.output / stretch.input;
  bool repeats = stretch.output % stretch.input == 0;
  Integers indices;
  for (const double source : sources_of(call, stretch)) {
    const auto index = static_cast<int64_t>(std::clamp<double>(rounded(mode, source), 0, stretch.input - 1));
    repeats = repeats && index == std::ssize(indices) / each;
    indices.push_back(index);
  }
  return repeats ? repeated(call.emit(), x, axis, 1, each) : call.emit().take(x, axis, indices);
}

// Keys's cubic convolution kernel.
double cubic_weight(double distance, double a) {
  if (distance <= 1) return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
  return distance < 2 ? a * (((distance - 5) * distance + 8) * distance - 4) : 0;
}

Tensor interpolate(const Call& call, const Tensor& x, int axis, const Stretch& stretch, bool is_cubic) {
  const double width = call.integer("antialias", 0) == 1 ? std::max(1 / stretch.scale, 1.0) : 1;
  const double reach = width * (is_cubic ? 2 : 1);
  const double sharpness = call.number("cubic_coeff_a", -0.75);
  const bool excludes_outside = call.integer("exclude_outside", 0) == 1;
  const Shape shape{stretch.output, stretch.input};
  Numbers matrix(constant_count(shape));
  for (std::span rest = matrix; const double source : sources_of(call, stretch)) {
    const std::span row = rest.first(stretch.input);
    rest = rest.subspan(row.size());
    for (auto tap = static_cast<int64_t>(std::ceil(source - reach)); tap <= source + reach; ++tap) {
      const int64_t inside = std::clamp<int64_t>(tap, 0, stretch.input - 1);
      const double distance = std::abs(tap - source) / width;
      if (inside == tap || !excludes_outside)
        row[inside] += is_cubic ? cubic_weight(distance, sharpness) : 1 - distance;
    }
    const double total = std::reduce(row.begin(), row.end());
    for (double& weight : row) weight /= total;
  }
  return call.emit().mix(x, axis, call.emit().value(Tensor::constant(Element::kFloat, shape, std::move(matrix))));
}

Tensors resize(const Call& call) {
  Tensor x = call.input(0);
  const std::string mode = call.text("mode", "nearest");
  if (mode != "nearest" && mode != "linear" && mode != "cubic") refuse("the mode {:?} is not supported", mode);
  if (call.text("keep_aspect_ratio_policy", "stretch") != "stretch")
    refuse("keep_aspect_ratio_policy is not supported");
  const bool has_sizes = call.has(3) && call.input(3).shape().count() > 0;
  const Numbers targets = call.input(has_sizes ? 3 : 2).numbers();
  const Dims axes = call.has("axes") ? Dims(call.attribute("axes").integers()) : natural_order(x.rank());
  if (std::ssize(targets) != axes.rank()) refuse("it needs a size or a scale for each of {} axes", axes.rank());

  for (int index = 0; index < axes.rank(); ++index) {
    const int axis = x.axis(axes[index]);
    const int64_t input = x.shape()[axis];
    const double output = has_sizes ? targets[index] : std::floor(static_cast<float>(input * targets[index]));
    if (input < 1 || std::isnan(output) || output < 1 || output > INT32_MAX)
      refuse("axis {} cannot get {} elements", axis, output);
    const Stretch stretch{input, static_cast<int64_t>(output), has_sizes ? output / input : targets[index]};
    if (stretch.scale == 1) continue;
    x = mode == "nearest" ? choose_nearest(call, x, axis, stretch)
                          : interpolate(call, x, axis, stretch, mode == "cubic");
  }
  return {x};
}

}  // namespace

std::vector<Operator> resize_operators() { return {{"Resize", resize, {1, 2, 3}}}; }

}  // namespace traind::onnx
