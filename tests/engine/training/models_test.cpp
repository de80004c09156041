// What can be told of the built-in models from their graphs and plans. tests/peer checks their numbers.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <map>
#include <set>

#include "base/error.h"
#include "bench/usual_step.h"
#include "engine/memory/plan.h"
#include "engine/ops/convolution.h"
#include "engine/runtime/backend.h"

namespace traind {
namespace {

constexpr const char* kVit = "vit_tiny_patch16_224";

struct NoWorkspace final : Target {
  int64_t workspace_bytes(const Launch& /*launch*/) const override { return 0; }
};

StepConfig config_for(std::string_view name, int64_t size, int64_t batch = 2) {
  return usual_step(find_model(name), batch, size, DType::kF32);
}

struct Planned {
  explicit Planned(const StepConfig& config, const OptimizerOptions& optimizer = {AdamW{}, 0.05})
      : plan(make_plan(training_graph(config, optimizer, {.lr = 1e-3}, table), NoWorkspace())) {}

  int64_t count(const OpDef& op) const { return std::ranges::count(plan.program.launches, &op, &Launch::op); }

  // A GPU compiles one kernel for each.
  size_t distinct_fused_kernels() const {
    std::set<std::vector<double>> kernels;
    for (const Launch& launch : plan.program.launches) {
      if (launch.op != &kFused) continue;
      const auto& kernel = launch.get<FusedKernel>();
      std::vector<double> key(kernel.domain.begin(), kernel.domain.end());
      for (const Instruction& step : kernel.instructions) {
        key.insert(key.end(), {static_cast<double>(step.op), step.constant});
      }
      kernels.insert(key);
    }
    return kernels.size();
  }

  StateTable table;
  ProgramPlan plan;
};

void expect_refusal(const StepConfig& config, const std::string& words) {
  StateTable table;
  EXPECT_THAT([&] { training_graph(config, {}, {}, table); }, testing::ThrowsMessage<Error>(testing::HasSubstr(words)));
}

TEST(Models, HaveTimmsParameterCounts) {
  const std::map<std::string, int64_t> counts{{"resnet18", 11'689'512},
                                              {"resnet34", 21'797'672},
                                              {"resnet50", 25'557'032},
                                              {"resnet101", 44'549'160},
                                              {"resnet152", 60'192'808},
                                              {"efficientnet_b0", 5'288'548},
                                              {"efficientnet_b1", 7'794'184},
                                              {"efficientnet_b2", 9'109'994},
                                              {"efficientnet_b3", 12'233'232},
                                              {"efficientnet_b4", 19'341'616},
                                              {"densenet121", 7'978'856},
                                              {"densenet169", 14'149'480},
                                              {"densenet201", 20'013'928},
                                              {kVit, 5'717'416},
                                              {"vit_small_patch16_224", 22'050'664},
                                              {"vit_base_patch16_224", 86'567'656},
                                              {"vit_large_patch16_224", 304'326'632},
                                              {"vit_small_patch14_dinov2", 22'441'192},
                                              {"vit_base_patch14_dinov2", 87'348'712},
                                              {"vit_large_patch14_dinov2", 305'392'616},
                                              {"convnext_tiny", 28'589'128},
                                              {"convnext_small", 50'223'688},
                                              {"convnext_base", 88'591'464},
                                              {"unet", 7'763'113},
                                              {"unet3d", 31'190'243},
                                              {"detector", 12'338'836}};
  ASSERT_EQ(built_in_models().size(), counts.size());
  for (const Model& model : built_in_models()) {
    StateTable table;
    prediction_graph(config_for(model.name, model.default_size), table);
    EXPECT_EQ(table.parameter_count(), counts.at(model.name)) << model.name;
  }
}

TEST(Models, RefuseSizesThatTheyCannotTake) {
  expect_refusal(config_for("resnet18", 16, 1), "only one value per channel");
  expect_refusal(config_for("densenet121", 28), "at least 29, not 28x28");
  expect_refusal(config_for(kVit, 100), "a multiple of 16, not 100x100");
  expect_refusal(config_for("vit_small_patch14_dinov2", 64), "a multiple of 14, not 64x64");
  expect_refusal(config_for("convnext_tiny", 31), "at least 32, not 31x31");
  expect_refusal(config_for("unet3d", 72), "multiples of 32, not 72x72x72; use a size such as 96");
  expect_refusal(config_for("unet3d", 32), "use a size of at least 64");
  StateTable table;
  EXPECT_NO_THROW(training_graph(config_for("densenet121", 29), {}, {}, table));

  StepConfig flat = config_for("unet3d", 64);
  flat.batch.fields.front().type.shape = {2, 64, 64, 1};
  expect_refusal(flat, "unet3d takes volumes");
}

TEST(Models, RefuseOptionsThatTheyLack) {
  const auto with = [](std::string_view name, ModelOptions options) {
    StepConfig config = config_for(name, 64);
    options.num_classes = 3;
    config.model_options = std::move(options);
    return config;
  };
  expect_refusal(with("densenet121", {.drop_path_rate = 0.1}), "model.drop_path_rate: densenet121 has no such option");
  expect_refusal(with("unet3d", {.drop_rate = 0.1}), "model.drop_rate");
  expect_refusal(with("unet3d", {.global_pool = "avg"}), "model.global_pool");
  expect_refusal(with("unet3d", {.filters = {8, 0}}), "model.filters");
  expect_refusal(with(kVit, {.zero_init_last = true}), "model.zero_init_last");
  expect_refusal(with(kVit, {.position_grid = {4}}), "model.position_grid must be two numbers");
  expect_refusal(with("convnext_tiny", {.position_grid = {4, 4}}), "model.position_grid: convnext_tiny has no");
  expect_refusal(with("resnet18", {.layer_norm_eps = 1e-5}), "model.layer_norm_eps");
  expect_refusal(with("resnet18", {.filters = {8}}), "model.filters");
  expect_refusal(with("resnet18", {.global_pool = "token"}), "it has avg, max, avgmax, catavgmax");
}

TEST(Models, LayerDecayCostsNoKernelAndNoByte) {
  const Planned plain(config_for(kVit, 64));
  const Planned decayed(config_for(kVit, 64), {.rule = AdamW{}, .weight_decay = 0.05, .layer_decay = 0.75});
  EXPECT_EQ(decayed.plan.program.launches.size(), plain.plan.program.launches.size());
  EXPECT_EQ(decayed.distinct_fused_kernels(), plain.distinct_fused_kernels());
  EXPECT_EQ(decayed.plan.arena_bytes, plain.plan.arena_bytes);
  EXPECT_EQ(decayed.table.bytes(), plain.table.bytes());
}

TEST(Models, TwiceTheBlocksNeedNoMoreKernelsWithStochasticDepth) {
  const auto kernels = [](std::string_view name) {
    StepConfig config = config_for(name, 64);
    config.model_options.drop_path_rate = 0.1;
    return Planned(config).distinct_fused_kernels();
  };
  EXPECT_EQ(kernels("resnet101"), kernels("resnet50"));
}

TEST(Freezing, CostsNoBackwardWorkNoActivationsAndNoOptimiserState) {
  StepConfig config = config_for("resnet18", 128, 16);
  config.freezing.globs = {"conv1", "bn1", "layer[123]"};
  const Planned partly(config);
  // layer4 has five convolutions, of which two read the frozen part.
  EXPECT_EQ(partly.count(kConvWeightGradient), 5);
  EXPECT_EQ(partly.count(kConvInputGradient), 3);
  EXPECT_NE(partly.table.find("layer4.0.conv1.weight.exp_avg"), nullptr);
  EXPECT_EQ(partly.table.find("layer3.1.conv2.weight.exp_avg"), nullptr);

  // Nothing is kept, so the peak is that of a forward pass, but for the labels and a few scalars.
  StateTable table;
  EXPECT_LE(partly.plan.peak_live_bytes(),
            make_plan(prediction_graph(config, table), NoWorkspace()).peak_live_bytes() + 4096);
}

TEST(Freezing, RefusesWhatWouldFreezeNothingOrEverything) {
  const auto with = [](std::string_view name, Freezing freezing) {
    StepConfig config = config_for(name, 64);
    config.freezing = std::move(freezing);
    return config;
  };
  expect_refusal(with("resnet18", {{"conv1", "layer_2"}}),
                 R"("layer_2" matches no module that has weights; did you mean "layer2"?)");
  expect_refusal(with("resnet18", {{"layer"}}), "matches no module");
  expect_refusal(with("resnet18", {{"*"}}), "nothing to train");
  expect_refusal(with(kVit, {.batch_norms = true}), "has no batch norms");
}

TEST(Freezing, AGlobNamesWholeModules) {
  const Freezing freezing{{"blocks.1", "*.attn", "pos_embed"}};
  EXPECT_TRUE(freezing.covers("blocks.1.mlp.fc1.weight"));
  EXPECT_FALSE(freezing.covers("blocks.10.mlp.fc1.weight"));
  EXPECT_TRUE(freezing.covers("blocks.10.attn.qkv.bias"));
  EXPECT_TRUE(freezing.covers("pos_embed"));
}

}  // namespace
}  // namespace traind
