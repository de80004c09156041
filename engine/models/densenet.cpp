#include <cmath>

#include "base/error.h"
#include "engine/models/families.h"
#include "engine/models/pooled_features.h"
#include "engine/nn/layers.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/pooling.h"
#include "engine/ops/view.h"

namespace traind {
namespace {

constexpr int64_t kGrowth = 32;
constexpr int64_t kSmallestSide = 29;  // Leaves one pixel after the last transition.

Value plain_conv(const Scope& scope, Value x, int64_t out, int64_t kernel, int64_t stride = 1) {
  return conv(scope, x, {.out = out, .kernel = kernel, .stride = stride, .init = WeightInit::kHeFanIn});
}

// All later layers of a block normalise the same channels, so each channel's moments are taken once.
struct Features {
  explicit Features(Value x) : values(copy(x)), statistics(moments(values, {x.shape().back()})) {}

  void append(const Features& more) {
    values = concat({values, more.values}, 3);
    statistics = {concat({statistics.mean, more.statistics.mean}, 0),
                  concat({statistics.variance, more.statistics.variance}, 0)};
  }

  Value activated(const Scope& norm) const { return relu(batch_norm(norm, values, statistics)); }

  Value values;
  Moments statistics;
};

Value dense_layer(const Scope& scope, const Features& seen) {
  const Value x = plain_conv(scope / "conv1", seen.activated(scope / "norm1"), 4 * kGrowth, 1);
  return plain_conv(scope / "conv2", relu(batch_norm(scope / "norm2", x)), kGrowth, 3);
}

Features dense_block(const Scope& scope, Value x, int layers) {
  Features seen(x);
  for (int layer = 1; layer <= layers; ++layer) {
    seen.append(Features(dense_layer((scope / fmt::format("denselayer{}", layer)).as_next_layer(), seen)));
  }
  return seen;
}

// Averaging commutes with a 1x1 convolution. Pooling first leaves that a quarter of the work, and of the input to keep.
Value transition(const Scope& scope, Value activated) {
  const Value x = average_pool(activated, {.kernel = 2});
  return plain_conv(scope / "conv", x, x.shape().back() / 2, 1);
}

Model densenet(const std::string& name, std::array<int, 4> depths) {
  const auto trunk = [=](const Scope& root, Value x, const ModelOptions& /*options*/) {
    if (std::min(x.shape()[1], x.shape()[2]) < kSmallestSide) {
      refuse("{} needs a size of at least {}, not {}x{}", name, kSmallestSide, x.shape()[1], x.shape()[2]);
    }
    const Scope features = root / "features";
    x = relu(batch_norm(features / "norm0", plain_conv(features / "conv0", x, 2 * kGrowth, 7, 2)));
    Values stages{x};
    x = max_pool(x, {.kernel = 3, .stride = 2, .padding = 1});
    Features seen = dense_block(features / "denseblock1", x, depths[0]);
    for (int stage = 1; stage < 4; ++stage) {
      const Scope scope = features / fmt::format("transition{}", stage);
      x = transition(scope, stages.emplace_back(seen.activated(scope / "norm")));
      seen = dense_block(features / fmt::format("denseblock{}", stage + 1), x, depths[stage]);
    }
    stages.push_back(seen.activated((features / "norm5").as_next_layer()));
    return stages;
  };
  const auto forward = [=](const Scope& root, Value x, const ModelOptions& options) {
    x = pooled_features(root, trunk(root, x, options).back(), options);
    const Initializer start{Initializer::kUniform, 1 / std::sqrt(x.shape().back())};
    return linear(root / "classifier", x, options.num_classes, start);
  };
  return {.name = name,
          .default_size = 224,
          .head = "classifier",
          .forward = forward,
          .trunk = trunk,
          .features = {.drop_rate = true, .global_pools = convolutional_pools()}};
}

}  // namespace

std::vector<Model> densenet_family() {
  return {
      densenet("densenet121", {6, 12, 24, 16}),
      densenet("densenet169", {6, 12, 32, 32}),
      densenet("densenet201", {6, 12, 48, 32}),
  };
}

}  // namespace traind
