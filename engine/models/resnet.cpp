#include "engine/models/resnet.h"

#include "engine/nn/layers.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/pooling.h"

namespace traind {
namespace {

struct BlockOptions {
  int64_t width;
  int64_t stride;
  double last_scale;  // Zero makes the block start as the identity.
};

using Block = Value (*)(const Scope& scope, Value x, const BlockOptions& block);

Value shortcut(const Scope& scope, Value x, int64_t out, int64_t stride) {
  if (stride == 1 && x.shape().back() == out) return x;
  return batch_norm(scope / 1, conv(scope / 0, x, {.out = out, .kernel = 1, .stride = stride}));
}

Value basic_block(const Scope& scope, Value x, const BlockOptions& block) {
  const auto [width, stride, last_scale] = block;
  Value y = relu(batch_norm(scope / "bn1", conv(scope / "conv1", x, {.out = width, .kernel = 3, .stride = stride})));
  y = batch_norm(scope / "bn2", conv(scope / "conv2", y, {.out = width, .kernel = 3}), last_scale);
  return relu(y + shortcut(scope / "downsample", x, width, stride));
}

Value bottleneck(const Scope& scope, Value x, const BlockOptions& block) {
  const auto [width, stride, last_scale] = block;
  Value y = relu(batch_norm(scope / "bn1", conv(scope / "conv1", x, {.out = width, .kernel = 1})));
  y = relu(batch_norm(scope / "bn2", conv(scope / "conv2", y, {.out = width, .kernel = 3, .stride = stride})));
  y = batch_norm(scope / "bn3", conv(scope / "conv3", y, {.out = 4 * width, .kernel = 1}), last_scale);
  return relu(y + shortcut(scope / "downsample", x, 4 * width, stride));
}

Model resnet(std::string name, Block block, std::array<int, 4> depths) {
  const auto forward = [=](const Scope& root, Value x, const ModelOptions& options) {
    x = relu(batch_norm(root / "bn1", conv(root / "conv1", x, {.out = 64, .kernel = 7, .stride = 2})));
    x = max_pool(x, {.kernel = 3, .stride = 2, .padding = 1});
    for (int stage = 0; stage < 4; ++stage) {
      const Scope layer = root / ("layer" + std::to_string(stage + 1));
      for (int index = 0; index < depths[stage]; ++index) {
        x = block(layer / index, x,
                  {.width = 64 << stage,
                   .stride = stage > 0 && index == 0 ? 2 : 1,
                   .last_scale = options.zero_init_last ? 0.0 : 1.0});
      }
    }
    return linear(root / "fc", global_average_pool(x), options.num_classes);
  };
  return {.name = std::move(name), .default_size = 224, .head = "fc", .forward = forward};
}

}  // namespace

std::vector<Model> resnet_family() {
  return {
      resnet("resnet18", basic_block, {2, 2, 2, 2}),  resnet("resnet34", basic_block, {3, 4, 6, 3}),
      resnet("resnet50", bottleneck, {3, 4, 6, 3}),   resnet("resnet101", bottleneck, {3, 4, 23, 3}),
      resnet("resnet152", bottleneck, {3, 8, 36, 3}),
  };
}

}  // namespace traind
