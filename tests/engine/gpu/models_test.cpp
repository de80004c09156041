// A miniature of each family trains on the emulator as it does on the CPU. backend_test.cpp has the ResNet.

#include <gmock/gmock.h>

#include "bench/usual_step.h"
#include "engine/backends/cpu/backend.h"
#include "engine/models/families.h"
#include "engine/models/positions.h"
#include "engine/nn/dropout.h"
#include "engine/nn/layers.h"
#include "engine/ops/attention.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/pooling.h"
#include "engine/ops/reduction.h"
#include "engine/ops/view.h"
#include "engine/runtime/executor.h"
#include "tests/engine/gpu/checks.h"

namespace traind::gpu {
namespace {

constexpr int64_t kBatch = 4;
constexpr int64_t kClasses = 3;
constexpr int64_t kSize = 8;

Value efficientnet(const Scope& root, Value x, const ModelOptions& /*options*/) {
  x = silu(batch_norm(root / "bn1", conv(root / "stem", x, {.out = 16, .kernel = 1})));
  Value y = silu(batch_norm(root / "bn2", conv(root / "depthwise", x, {.out = 16, .kernel = 3, .groups = 16})));
  Value gate = mean(y, per_sample_and_channel(y.shape()));
  gate = silu(conv(root / "reduce", gate, {.out = 4, .kernel = 1, .bias = true}));
  y = y * sigmoid(conv(root / "expand", gate, {.out = 16, .kernel = 1, .bias = true}));
  return linear(root / "head", global_average_pool(DropPath(root / "drop", 2, 0.25)(1, y) + x), kClasses);
}

Value densenet(const Scope& root, Value x, const ModelOptions& /*options*/) {
  x = conv(root / "stem", x, {.out = 8, .kernel = 1});
  for (int layer = 0; layer < 2; ++layer) {
    x = concat({x, conv(root / "conv" / layer, relu(batch_norm(root / "bn" / layer, x)), {.out = 8, .kernel = 3})}, 3);
  }
  x = average_pool(relu(batch_norm(root / "transition", x)), {.kernel = 2});
  return linear(root / "head", global_average_pool(x), kClasses);
}

Value convnext(const Scope& root, Value x, const ModelOptions& /*options*/) {
  x = patch_conv(root / "stem", x, 16, 2, WeightInit::kPyTorch);
  const Value y = conv(root / "depthwise", x, {.out = 16, .kernel = 7, .groups = 16, .bias = true});
  x = x + layer_scale(root, gelu(linear(root / "mlp", layer_norm(root / "norm", y, 1e-6), 16)), 0.5);
  return linear(root / "head", global_average_pool(x), kClasses);
}

Value vit(const Scope& root, Value x, const ModelOptions& /*options*/) {
  const Value token = root.declare_embedding({"token", {1, 1, 16}, StateRole::kParameter, {Initializer::kNormal, 1}});
  x = concat({broadcast(token, {kBatch, 1, 16}), patch_embedding(root / "patches", x, 16, 4)}, 1);
  const Value positions = root.declare({"positions", {1, 10, 16}, StateRole::kParameter, {Initializer::kNormal, 0.1}});
  x = x + resample_positions(root, positions, {3, 3}, {2, 2}, /*antialias=*/false);
  const Value packed = linear(root / "qkv", layer_norm(root / "norm", x, 1e-6), 48);
  const Values qkv = split(reshape(packed, {kBatch, 5, 6, 8}), 2, 3);
  x = x + gelu(linear(root / "mlp", reshape(attention(qkv[0], qkv[1], qkv[2]), x.shape()), 16));
  return linear(root / "head", reshape(slice(x, 1, 0, 1), {kBatch, 16}), kClasses);
}

// Two levels, and the real model's task.
Value detector(const Scope& root, Value x, const ModelOptions& /*options*/) {
  Values levels;
  for (int level = 0; level < 2; ++level) {
    x = relu(batch_norm(root / "bn" / level, conv(root / "conv" / level, x, {.out = 8, .kernel = 3, .stride = 2})));
    levels.push_back(reshape(x, {kBatch, x.shape()[1] * x.shape()[2], 8}));
  }
  x = concat(levels, 1);
  return concat({linear(root / "boxes", x, kBoxNumbers), linear(root / "head", x, kClasses)}, 2);
}

// On one batch, in which brightness tells the class.
std::vector<float> losses_on(Backend& backend, StepConfig config, DType precision, std::optional<int64_t> budget = {}) {
  config.precision = precision;
  if (!config.model->detects) config.batch.fields.back().type.dtype = DType::kU8;
  StateTable table;
  const ProgramPlan plan =
      make_plan(training_graph(config, {Sgd{}}, {.lr = 0.05}, table), backend, {precision, budget});
  Allocator allocator(backend);
  State state(allocator, table);
  state.initialize(1);
  Arena arena(allocator);
  arena.reserve(plan.arena_bytes);
  Executor executor(plan, state, arena);

  Random random{0};
  std::vector<float> samples(config.batch.image().shape.count());
  std::vector<uint8_t> labels(config.model->segments ? samples.size() : kBatch);
  for (size_t i = 0; i < labels.size(); ++i) labels[i] = i % kClasses;
  for (size_t i = 0; i < samples.size(); ++i)
    samples[i] = labels[i * labels.size() / samples.size()] - random.uniform(0, 2);
  const std::vector<float> boxes = config.model->detects ? usual_targets(config) : std::vector<float>();
  std::vector<float> losses;
  for (int32_t step = 0; step < 4; ++step) {
    executor.write(fields::kImage, std::as_bytes(std::span(samples)));
    executor.write(config.task->target, boxes.empty() ? as_bytes(std::span(labels)) : as_bytes(std::span(boxes)));
    executor.write_scalar(ports::kStep, step);
    losses.push_back(executor.read_scalar(executor.run(), ports::kLoss));
  }
  return losses;
}

void expect_to_track_the_cpu(const Model& model) {
  const StepConfig config =
      model.segments ? default_step(model, {.num_classes = kClasses, .filters = {8, 8}}, {DType::kF32, {2, 4, 4, 4, 1}})
                     : default_step(model, {kClasses}, {DType::kF32, {kBatch, kSize, kSize, 3}});
  const std::vector<float> on_cpu = losses_on(*make_cpu_backend(), config, DType::kF32);
  const float fall = on_cpu.front() - on_cpu.back();
  ASSERT_GT(fall, 0.05);
  // Products then carry their passes.
  const EmulatedGpu gpu({.architecture = "sm_80"}, {.prefers_matrix = true});
  const std::vector<float> on_gpu = losses_on(*gpu.backend, config, DType::kBF16);
  EXPECT_THAT(on_gpu, testing::Pointwise(testing::FloatNear(0.05 * fall), on_cpu));
  EXPECT_EQ(losses_on(*gpu.backend, config, DType::kBF16, /*budget=*/0), on_gpu);
  EXPECT_EQ(gpu.backend->stats().wrong_candidates, 0);
  if (!is_slow_run()) return;
  EXPECT_THAT(losses_on(*gpu.backend, config, DType::kF32), testing::Pointwise(testing::FloatNear(1e-4), on_cpu));
}

TEST(Families, EfficientNet) { expect_to_track_the_cpu({.forward = efficientnet}); }
TEST(Families, DenseNet) { expect_to_track_the_cpu({.forward = densenet}); }
TEST(Families, ConvNext) { expect_to_track_the_cpu({.forward = convnext}); }
TEST(Families, Vit) { expect_to_track_the_cpu({.forward = vit}); }
TEST(Families, Detector) {
  expect_to_track_the_cpu({.forward = detector, .features = {.pyramid = {2, 4}}, .detects = true});
}
TEST(Families, UNet) { expect_to_track_the_cpu(find_model("unet3d")); }

}  // namespace
}  // namespace traind::gpu
