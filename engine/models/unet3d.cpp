#include <fmt/format.h>

#include "base/error.h"
#include "engine/models/families.h"
#include "engine/nn/layers.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/view.h"
#include "engine/tensor/arithmetic.h"

namespace traind {
namespace {

constexpr int kMaxLevels = 12;

void check_levels(const Shape& samples, const std::vector<int64_t>& filters) {
  if (filters.size() > kMaxLevels || std::ranges::min(filters) < 1) {
    refuse("model.filters must be 1 to {} positive numbers, not {}", kMaxLevels, fmt::join(filters, ", "));
  }
  const int64_t factor = int64_t{1} << (filters.size() - 1);
  const std::span sides(samples.begin() + 1, 3);
  if (std::ranges::any_of(sides, [&](int64_t side) { return side % factor != 0; })) {
    refuse(
        "unet3d with {} levels of filters needs sides that are multiples of {}, not {}; use a size such as {}, or "
        "fewer filters",
        filters.size(), factor, fmt::join(sides, "x"), std::max(round_up(std::ranges::max(sides), factor), 2 * factor));
  }
  if (std::ranges::max(sides) == factor) {
    refuse(
        "unet3d with {} levels of filters shrinks {} to one voxel, which has no variance; use a size of at least {}, "
        "or fewer filters",
        filters.size(), fmt::join(sides, "x"), 2 * factor);
  }
}

Value conv_pair(const Scope& scope, Value x, int64_t out, int64_t stride) {
  x = conv(scope / "conv1", x, {.out = out, .kernel = 3, .stride = stride, .init = WeightInit::kPyTorch});
  x = relu(instance_norm(scope / "norm1", x));
  x = conv(scope / "conv2", x, {.out = out, .kernel = 3, .init = WeightInit::kPyTorch});
  return relu(instance_norm(scope / "norm2", x));
}

Value unet3d(const Scope& root, Value x, const ModelOptions& options) {
  const std::vector<int64_t>& filters = options.filters;
  check_levels(x.shape(), filters);
  const int levels = static_cast<int>(filters.size());

  Values skips{conv_pair(root / "down" / 0, x, filters[0], 1)};
  for (int level = 1; level < levels; ++level) {
    skips.push_back(conv_pair((root / "down" / level).as_next_layer(), skips.back(), filters[level], 2));
  }
  x = skips.back();
  for (int index = 0, level = levels - 2; level >= 0; ++index, --level) {
    x = upsampling_conv((root / "upsample" / index).as_next_layer(), x, filters[level], 2);
    x = conv_pair(root / "up" / index, concat({x, skips[level]}, 4), filters[level], 1);
  }
  return conv((root / "head").as_next_layer(), x,
              {.out = options.num_classes, .kernel = 1, .bias = true, .init = WeightInit::kPyTorch});
}

}  // namespace

std::vector<Model> unet3d_family() {
  return {{.name = "unet3d",
           .default_size = 128,
           .head = "head",
           .forward = unet3d,
           .features = {.filters = {32, 64, 128, 256, 320, 320}},
           .segments = true,
           .spatial_axes = 3}};
}

}  // namespace traind
