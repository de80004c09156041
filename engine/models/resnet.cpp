#include <numeric>

#include "engine/models/families.h"
#include "engine/models/pooled_features.h"
#include "engine/nn/dropout.h"
#include "engine/nn/layers.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/pooling.h"

namespace traind {
namespace {

struct BranchOptions {
  int64_t width;
  int64_t stride;
  double last_scale;  // Zero makes the block start as the identity.
};

using Branch = Value (*)(const Scope& scope, Value x, const BranchOptions& branch);

Value basic_branch(const Scope& scope, Value x, const BranchOptions& branch) {
  const auto [width, stride, last_scale] = branch;
  x = relu(batch_norm(scope / "bn1", conv(scope / "conv1", x, {.out = width, .kernel = 3, .stride = stride})));
  return batch_norm(scope / "bn2", conv(scope / "conv2", x, {.out = width, .kernel = 3}), last_scale);
}

Value bottleneck(const Scope& scope, Value x, const BranchOptions& branch) {
  const auto [width, stride, last_scale] = branch;
  x = relu(batch_norm(scope / "bn1", conv(scope / "conv1", x, {.out = width, .kernel = 1})));
  x = relu(batch_norm(scope / "bn2", conv(scope / "conv2", x, {.out = width, .kernel = 3, .stride = stride})));
  return batch_norm(scope / "bn3", conv(scope / "conv3", x, {.out = 4 * width, .kernel = 1}), last_scale);
}

Value shortcut(const Scope& scope, Value x, int64_t out, int64_t stride) {
  if (stride == 1 && x.shape().back() == out) return x;
  return batch_norm(scope / 1, conv(scope / 0, x, {.out = out, .kernel = 1, .stride = stride}));
}

Model resnet(std::string name, Branch branch, std::array<int, 4> depths) {
  const auto trunk = [=](const Scope& root, Value x, const ModelOptions& options) {
    const int blocks = std::reduce(depths.begin(), depths.end());
    const DropPath drop_path(root / "drop_path", blocks, options.drop_path_rate / (blocks - 1));
    const double last_scale = *options.zero_init_last ? 0 : 1;

    x = relu(batch_norm(root / "bn1", conv(root / "conv1", x, {.out = 64, .kernel = 7, .stride = 2})));
    Values stages{x};
    x = max_pool(x, {.kernel = 3, .stride = 2, .padding = 1});
    for (int stage = 0, number = 0; stage < 4; ++stage) {
      for (int index = 0; index < depths[stage]; ++index) {
        const Scope block = (root / ("layer" + std::to_string(stage + 1)) / index).as_next_layer();
        const int64_t stride = stage > 0 && index == 0 ? 2 : 1;
        const Value y = drop_path(number++, branch(block, x, {64 << stage, stride, last_scale}));
        x = relu(y + shortcut(block / "downsample", x, y.shape().back(), stride));
      }
      stages.push_back(x);
    }
    return stages;
  };
  const auto forward = [=](const Scope& root, Value x, const ModelOptions& options) {
    x = pooled_features(root, trunk(root, x, options).back(), options);
    return linear((root / "fc").as_next_layer(), x, options.num_classes);
  };
  return {
      .name = std::move(name),
      .default_size = 224,
      .head = "fc",
      .forward = forward,
      .trunk = trunk,
      .features = {
          .zero_init_last = true, .drop_rate = true, .drop_path_rate = true, .global_pools = convolutional_pools()}};
}

}  // namespace

std::vector<Model> resnet_family() {
  return {
      resnet("resnet18", basic_branch, {2, 2, 2, 2}), resnet("resnet34", basic_branch, {3, 4, 6, 3}),
      resnet("resnet50", bottleneck, {3, 4, 6, 3}),   resnet("resnet101", bottleneck, {3, 4, 23, 3}),
      resnet("resnet152", bottleneck, {3, 8, 36, 3}),
  };
}

}  // namespace traind
