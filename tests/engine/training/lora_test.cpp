#include <gtest/gtest.h>

#include <set>

#include "engine/backends/cpu/backend.h"
#include "engine/memory/plan.h"
#include "engine/training/steps.h"

namespace traind {
namespace {

constexpr int64_t kBatch = 4;
constexpr int64_t kWidth = 192;  // Of vit_tiny.
constexpr int64_t kTokens = 17;

struct Plans {
  Plans(const std::string& model, const Freezing& freezing) {
    StepConfig config = default_step(find_model(model), {.num_classes = 4}, {DType::kF32, {kBatch, 64, 64, 3}});
    config.freezing = freezing;
    const auto backend = make_cpu_backend();
    StateTable plain;
    prediction = make_plan(prediction_graph(config, plain), *backend);
    training = make_plan(training_graph(config, {.rule = AdamW{0.9, 0.999}}, {.lr = 1, .steps = 1}, table), *backend);
  }

  // The temporaries that are in memory when the first launch of the loss starts, and are read after that.
  std::vector<Buffer> kept_for_backward() const {
    std::set<BufferId> written;
    std::set<BufferId> kept;
    bool is_past = false;
    for (const Launch& launch : training.program.launches) {
      is_past |= launch.label == "loss";
      for (const View& view : launch.inputs) {
        if (is_past && written.contains(view.buffer)) kept.insert(view.buffer);
      }
      for (const View& view : launch.outputs) {
        if (!is_past && training.program.buffers[view.buffer].kind == BufferKind::kTemporary)
          written.insert(view.buffer);
      }
    }
    EXPECT_TRUE(is_past);
    std::vector<Buffer> buffers;
    buffers.reserve(kept.size());
    for (const BufferId buffer : kept) buffers.push_back(training.program.buffers[buffer]);
    return buffers;
  }

  int64_t kept_bytes() const {
    int64_t bytes = 0;
    for (const Buffer& buffer : kept_for_backward()) bytes += buffer.bytes;
    return bytes;
  }

  StateTable table;
  ProgramPlan prediction;
  ProgramPlan training;
};

Freezing lora_on(const std::string& target) {
  return {.lora = Lora{.rank = 4, .targets = {target}, .unfrozen = {"head"}}};
}

TEST(FrozenTrunk, KeepsOnlyWhatTheHeadSees) {
  const Plans vit("vit_tiny_patch16_224", {.globs = {"*_embed", "cls_token", "blocks", "norm"}});
  const Plans resnet("resnet18", {.globs = {"conv1", "bn1", "layer*"}});
  for (const auto& [plans, width] : {std::pair(&vit, kWidth), std::pair(&resnet, int64_t{512})}) {
    const int64_t features = kBatch * width * size_of(DType::kF32);
    EXPECT_GE(plans->kept_bytes(), features);
    EXPECT_LT(plans->kept_bytes(), features + 1024);
    EXPECT_LT(plans->training.arena_bytes, plans->prediction.arena_bytes + 4096);
    EXPECT_LT(plans->training.program.flops(), 1.001 * plans->prediction.program.flops());
  }
}

TEST(Lora, KeepsNothingOfTheBlocksBeforeItsFirstTarget) {
  const int64_t stream = kBatch * kTokens * kWidth * size_of(DType::kF32);
  // A block keeps its two norms' inputs, q, k, v, attention's output and GELU's input. The last computes one token.
  const int64_t two_blocks = Plans("vit_tiny_patch16_224", lora_on("blocks.1[01].attn")).kept_bytes();
  const int64_t all_blocks = Plans("vit_tiny_patch16_224", lora_on("*.attn")).kept_bytes();
  EXPECT_LT(two_blocks, 15 * stream);
  EXPECT_GT(all_blocks, 110 * stream);
  EXPECT_LT(all_blocks, 118 * stream);
}

TEST(Lora, ComputesNoGradientOfAFrozenWeight) {
  const Plans plans("vit_tiny_patch16_224", lora_on("*.attn"));
  // Each weight's gradient would cost as much as its forward pass, for three times the prediction's arithmetic in all.
  EXPECT_LT(plans.training.program.flops(), 2.1 * plans.prediction.program.flops());
  for (const StateSpec& spec : plans.table.specs()) {
    if (spec.role != StateRole::kOptimizer || spec.shape.rank() == 0) continue;
    EXPECT_TRUE(spec.name.starts_with("head.") || spec.name.find(".lora_") != std::string::npos) << spec.name;
  }
  for (const Launch& launch : plans.training.program.launches) {
    for (const View& view : launch.outputs) {
      EXPECT_NE(view.layout.shape.count(), 3 * kWidth * kWidth) << launch.label;
      EXPECT_NE(view.layout.shape.count(), kWidth * kWidth) << launch.label;
    }
  }
}

}  // namespace
}  // namespace traind
