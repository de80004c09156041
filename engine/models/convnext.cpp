#include <numeric>

#include "base/error.h"
#include "engine/models/families.h"
#include "engine/models/pooled_features.h"
#include "engine/nn/dropout.h"
#include "engine/nn/layers.h"
#include "engine/ops/elementwise.h"

namespace traind {
namespace {

constexpr Initializer kStart{Initializer::kNormal, 0.02};
constexpr WeightInit kConvStart = WeightInit::kSmallNormal;

Value norm(const Scope& scope, Value x) { return layer_norm(scope, x, kLayerNormEpsilon); }

Value branch(const Scope& scope, Value x) {
  const int64_t width = x.shape().back();
  x = conv(scope / "conv_dw", x, {.out = width, .kernel = 7, .groups = width, .bias = true, .init = kConvStart});
  x = gelu(linear(scope / "mlp" / "fc1", norm(scope / "norm", x), 4 * width, kStart));
  return layer_scale(scope, linear(scope / "mlp" / "fc2", x, width, kStart), 1e-6);
}

Value downsample(const Scope& scope, Value x) {
  return patch_conv(scope / 1, norm(scope / 0, x), 2 * x.shape().back(), 2, kConvStart);
}

Model convnext(const std::string& name, int64_t width, std::array<int, 4> depths) {
  const auto trunk = [=](const Scope& root, Value x, const ModelOptions& options) {
    if (std::min(x.shape()[1], x.shape()[2]) < kTrunkStride) {
      refuse("{} needs a size of at least {}, not {}x{}", name, kTrunkStride, x.shape()[1], x.shape()[2]);
    }
    const int blocks = std::reduce(depths.begin(), depths.end());
    const DropPath drop_path(root / "drop_path", blocks, options.drop_path_rate / (blocks - 1));

    x = norm(root / "stem" / 1, patch_conv(root / "stem" / 0, x, width, 4, kConvStart));
    Values stages{Value()};
    for (int position = 0, number = 0; position < std::ssize(depths); ++position) {
      const Scope stage = root / "stages" / position;
      for (int index = 0; index < depths[position]; ++index) {
        const Scope block = (stage / "blocks" / index).as_next_layer();
        if (position > 0 && index == 0) x = downsample(stage / "downsample", x);
        x = drop_path(number++, branch(block, x)) + x;
      }
      stages.push_back(x);
    }
    return stages;
  };
  const auto forward = [=](const Scope& root, Value x, const ModelOptions& options) {
    x = global_pool(trunk(root, x, options).back(), options.global_pool);
    const Scope head = (root / "head").as_next_layer();
    x = layer_norm(head / "norm", x, *options.layer_norm_eps);
    return linear(head / "fc", dropout(root / "head_drop", x, options.drop_rate), options.num_classes, kStart);
  };
  return {.name = name,
          .default_size = 224,
          .head = "head.fc",
          .forward = forward,
          .trunk = trunk,
          .features = {.drop_rate = true,
                       .drop_path_rate = true,
                       .global_pools = {"avg", "max", "avgmax"},
                       .has_layer_norms = true}};
}

}  // namespace

std::vector<Model> convnext_family() {
  return {
      convnext("convnext_tiny", 96, {3, 3, 9, 3}),
      convnext("convnext_small", 96, {3, 3, 27, 3}),
      convnext("convnext_base", 128, {3, 3, 27, 3}),
  };
}

}  // namespace traind
