#include <cmath>

#include "engine/models/families.h"
#include "engine/models/pooled_features.h"
#include "engine/nn/dropout.h"
#include "engine/nn/layers.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/reduction.h"

namespace traind {
namespace {

struct Stage {
  int64_t out;
  int64_t kernel;
  int64_t stride;  // The stride of the stage's first block.
  int blocks;
};

constexpr std::array<Stage, 7> kStagesOfB0{
    {{16, 3, 1, 1}, {24, 3, 2, 2}, {40, 5, 2, 2}, {80, 3, 2, 3}, {112, 5, 1, 3}, {192, 5, 2, 4}, {320, 3, 1, 1}}};

struct Scaling {
  // The nearest multiple of 8 that loses no more than a tenth.
  int64_t channels(int64_t of_b0) const {
    const double exact = static_cast<double>(of_b0) * width;
    const int64_t rounded = std::lround(exact / 8) * 8;
    return static_cast<double>(rounded) < 0.9 * exact ? rounded + 8 : rounded;
  }

  int blocks(const Stage& stage) const { return static_cast<int>(std::ceil(stage.blocks * depth)); }

  double width;
  double depth;
};

Value depthwise(const Scope& scope, Value x, int64_t kernel, int64_t stride) {
  const int64_t channels = x.shape().back();
  return conv(scope, x, {.out = channels, .kernel = kernel, .stride = stride, .groups = channels});
}

Value squeeze_excite(const Scope& scope, Value x, int64_t squeezed) {
  Value gate = mean(x, per_sample_and_channel(x.shape()));
  gate = silu(conv(scope / "conv_reduce", gate, {.out = squeezed, .kernel = 1, .bias = true}));
  return x * sigmoid(conv(scope / "conv_expand", gate, {.out = x.shape().back(), .kernel = 1, .bias = true}));
}

Value depthwise_separable(const Scope& scope, Value x, int64_t out, int64_t kernel, int64_t stride) {
  x = silu(batch_norm(scope / "bn1", depthwise(scope / "conv_dw", x, kernel, stride)));
  x = squeeze_excite(scope / "se", x, x.shape().back() / 4);
  return batch_norm(scope / "bn2", conv(scope / "conv_pw", x, {.out = out, .kernel = 1}));
}

Value inverted_bottleneck(const Scope& scope, Value x, int64_t out, int64_t kernel, int64_t stride) {
  const int64_t in = x.shape().back();
  x = silu(batch_norm(scope / "bn1", conv(scope / "conv_pw", x, {.out = 6 * in, .kernel = 1})));
  x = silu(batch_norm(scope / "bn2", depthwise(scope / "conv_dw", x, kernel, stride)));
  x = squeeze_excite(scope / "se", x, in / 4);
  return batch_norm(scope / "bn3", conv(scope / "conv_pwl", x, {.out = out, .kernel = 1}));
}

Model efficientnet(std::string name, Scaling scaling, int64_t size) {
  const auto trunk = [=](const Scope& root, Value x, const ModelOptions& options) {
    int blocks = 0;
    for (const Stage& stage : kStagesOfB0) blocks += scaling.blocks(stage);
    const DropPath drop_path(root / "drop_path", blocks, options.drop_path_rate / blocks);

    x = conv(root / "conv_stem", x, {.out = scaling.channels(32), .kernel = 3, .stride = 2});
    x = silu(batch_norm(root / "bn1", x));
    Values stages;
    for (int position = 0, number = 0; position < std::ssize(kStagesOfB0); ++position) {
      const Stage& stage = kStagesOfB0[position];
      if (stage.stride > 1) stages.push_back(x);
      const auto branch = position == 0 ? depthwise_separable : inverted_bottleneck;
      for (int index = 0; index < scaling.blocks(stage); ++index, ++number) {
        const Scope block = (root / "blocks" / position / index).as_next_layer();
        const Value y = branch(block, x, scaling.channels(stage.out), stage.kernel, index == 0 ? stage.stride : 1);
        x = index == 0 ? y : drop_path(number, y) + x;
      }
    }
    x = silu(batch_norm(root / "bn2", conv(root / "conv_head", x, {.out = scaling.channels(1280), .kernel = 1})));
    stages.push_back(x);
    return stages;
  };
  const auto forward = [=](const Scope& root, Value x, const ModelOptions& options) {
    x = pooled_features(root, trunk(root, x, options).back(), options);
    const Initializer start{Initializer::kUniform, 1 / std::sqrt(options.num_classes)};
    return linear((root / "classifier").as_next_layer(), x, options.num_classes, start);
  };
  return {.name = std::move(name),
          .default_size = size,
          .head = "classifier",
          .forward = forward,
          .trunk = trunk,
          .features = {.drop_rate = true, .drop_path_rate = true, .global_pools = convolutional_pools()}};
}

}  // namespace

std::vector<Model> efficientnet_family() {
  // B1's default weights come from a later recipe than the others', with another normalisation.
  Model b1 = efficientnet("efficientnet_b1", {1.0, 1.1}, 240);
  b1.mean = b1.std = {0.5, 0.5, 0.5};
  return {
      efficientnet("efficientnet_b0", {1.0, 1.0}, 224), b1,
      efficientnet("efficientnet_b2", {1.1, 1.2}, 256), efficientnet("efficientnet_b3", {1.2, 1.4}, 288),
      efficientnet("efficientnet_b4", {1.4, 1.8}, 320),
  };
}

}  // namespace traind
