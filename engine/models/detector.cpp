#include <fmt/format.h>

#include <bit>
#include <cmath>

#include "base/error.h"
#include "engine/models/families.h"
#include "engine/nn/layers.h"
#include "engine/nn/lora.h"
#include "engine/ops/convolution.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/view.h"
#include "engine/tensor/arithmetic.h"

namespace traind {
namespace {

constexpr size_t kMostTowerLayers = 8;
// Nearly all locations are background, so scores start low. It is no part of the bias, which a new class starts at 0.
constexpr double kStartingLogit = -5;

void check(const ModelOptions& options, const Shape& images) {
  const std::vector<int64_t>& strides = options.pyramid;
  const auto is_not_next = [](int64_t stride, int64_t next) { return next != 2 * stride; };
  if (!std::has_single_bit<uint64_t>(strides.front()) || strides.front() > kTrunkStride ||
      std::ranges::adjacent_find(strides, is_not_next) != strides.end()) {
    refuse("model.pyramid must start at 4, 8, 16 or 32, and double from there, such as [8, 16, 32]; it is [{}]",
           fmt::join(strides, ", "));
  }
  if (options.filters.size() > kMostTowerLayers + 1) {
    refuse("model.filters are the pyramid's width and then those of the head's convolutions, {} at most",
           kMostTowerLayers);
  }
  if (images[1] % kTrunkStride != 0 || images[2] % kTrunkStride != 0) {
    refuse("detector needs sides that are multiples of {}, not {}x{}; use a shape such as [{}, {}]", kTrunkStride,
           images[1], images[2], round_up(images[1], kTrunkStride), round_up(images[2], kTrunkStride));
  }
}

Value conv_norm(const Scope& scope, Value x, const ConvLayer& layer) {
  return batch_norm(scope / "bn", conv(scope / "conv", x, layer));
}

// Each pixel of `coarse` is added to the four of `fine` that it covers.
Value add_upsampled(Value fine, Value coarse) {
  const Shape& shape = coarse.shape();
  const int64_t rows = shape[0] * shape[1];
  return reshape(reshape(fine, {rows, 2, shape[2], 2, shape[3]}) + reshape(coarse, {rows, 1, shape[2], 1, shape[3]}),
                 fine.shape());
}

// Gives a level for each stride. Its modules are named by their strides.
Values feature_pyramid(const Scope& scope, const Values& stages, const std::vector<int64_t>& strides, int64_t width) {
  Values levels;
  Value merged;
  for (int stage = kTrunkStages - 1, stride = kTrunkStride; stride >= strides.front(); --stage, stride /= 2) {
    const Value lateral = conv_norm(scope / "lateral" / stride, stages[stage], {.out = width, .kernel = 1});
    merged = merged ? add_upsampled(lateral, merged) : lateral;
    if (stride > strides.back()) continue;
    levels.insert(levels.begin(), relu(conv_norm(scope / "output" / stride, merged, {.out = width, .kernel = 3})));
  }
  for (int stride = 2 * kTrunkStride; stride <= strides.back(); stride *= 2) {
    const ConvLayer halving{.out = width, .kernel = 3, .stride = 2};
    levels.push_back(relu(conv_norm(scope / "output" / stride, levels.back(), halving)));
  }
  return levels;
}

Value by_location(Value x) {
  const int64_t samples = x.shape()[0];
  return reshape(x, {samples, x.shape().count() / samples / x.shape().back(), x.shape().back()});
}

// Gives N,locations,width. The levels share the convolutions. Their statistics differ, so each has its own norms.
Value tower(const Scope& scope, Values levels, const ModelOptions& options) {
  for (int layer = 0; layer + 1 < std::ssize(options.filters); ++layer) {
    const int64_t width = options.filters[layer + 1];
    const Value weight = (scope / layer / "conv")
                             .declare({.name = "weight",
                                       .shape = {width, 3, 3, options.filters[layer]},
                                       .role = StateRole::kParameter,
                                       .initializer = {Initializer::kNormal, std::sqrt(2.0 / (9 * width))},
                                       .channels_last = true});
    for (size_t level = 0; level < levels.size(); ++level) {
      const Scope norm = scope / layer / "bn" / static_cast<int>(options.pyramid[level]);
      const Value x = adapted_conv(scope.network(), levels[level], weight, {.padding = 1});
      // Flat from here, the last norm writes straight into the concat.
      levels[level] = relu(batch_norm(norm, layer + 2 == std::ssize(options.filters) ? by_location(x) : x));
    }
  }
  for (Value& x : levels) x = by_location(x);
  return concat(levels, 1);
}

Value detector(const Scope& root, Value images, const ModelOptions& options) {
  check(options, images.shape());
  const Values stages = backbone_stages(root, images, options.backbone);
  const Values levels =
      feature_pyramid((root / "pyramid").as_next_layer(), stages, options.pyramid, options.filters[0]);
  const Initializer small{Initializer::kNormal, 0.01};
  const Value boxes = linear(root / "box_head", tower(root / "box_tower", levels, options), 4, small);
  const Value logits = linear(root / "head", tower(root / "class_tower", levels, options), options.num_classes, small);
  return concat({boxes, logits + kStartingLogit}, 2);
}

}  // namespace

std::vector<Model> detector_family() {
  return {{.name = "detector",
           .default_size = 640,
           .head = "head",
           .forward = detector,
           .features = {.filters = {128, 128, 128}, .pyramid = {8, 16, 32}, .backbone = "resnet18"},
           .detects = true}};
}

}  // namespace traind
