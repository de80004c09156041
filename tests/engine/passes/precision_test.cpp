#include <gmock/gmock.h>

#include "engine/backends/reference/backend.h"
#include "engine/graph/boundary.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/matmul.h"
#include "engine/ops/normalization.h"
#include "engine/passes/autodiff.h"
#include "engine/runtime/executor.h"
#include "engine/training/steps.h"

namespace traind {
namespace {

// Each block adds a quarter of bf16's spacing at the stream's size, which rounding the stream would lose every time.
TEST(ResidualStream, KeepsSmallTermsInBf16) {
  constexpr int kBlocks = 16;
  constexpr float kTerm = 0x1p-9F;
  Graph graph;
  const Value first = input(graph, "x", {DType::kF32, {2, 2}});
  const Value weight = input(graph, "weight", {DType::kF32, {2, 2}});
  const Value one = constant(graph, 1);
  Value x = first;
  for (int block = 0; block < kBlocks; ++block) {
    x = x + matmul(normalize(x, moments(x, per_row(x.shape())), one, constant(graph, 0), 0), weight);
  }
  output("y", x);

  const std::unique_ptr<Backend> backend = make_reference_backend();
  const ProgramPlan plan = make_plan(graph, *backend, {.precision = DType::kBF16});
  Allocator allocator(*backend);
  const StateTable table;
  State state(allocator, table);
  Arena arena(allocator);
  arena.reserve(plan.arena_bytes);
  Executor executor(plan, state, arena);
  const std::vector<float> start{1.5, -1.5, -1.25, 1.25};
  const std::vector<float> diagonal{kTerm, 0, 0, kTerm};
  executor.write("x", std::as_bytes(std::span(start)));
  executor.write("weight", std::as_bytes(std::span(diagonal)));
  std::vector<float> y(start.size());
  executor.read(executor.run(), "y", std::as_writable_bytes(std::span(y)));
  constexpr float kGrowth = kBlocks * kTerm;
  EXPECT_THAT(y, testing::ElementsAre(1.5 + kGrowth, -1.5 - kGrowth, -1.25 - kGrowth, 1.25 + kGrowth));
}

constexpr int64_t kBatch = 5;  // No weight has it as an extent.

std::vector<Launch> bf16_step(std::string_view model) {
  StateTable table;
  const StepConfig config = default_step(find_model(model), {.num_classes = 10}, {DType::kU8, {kBatch, 64, 64, 3}});
  const Graph graph = training_graph(config, {AdamW{}}, {.lr = 1e-3}, table);
  return make_plan(graph, *make_reference_backend(), {.precision = DType::kBF16}).program.launches;
}

TEST(ResidualStream, OfAViTIsFp32BothWaysWithNoKernelToConvertIt) {
  const Shape stream{kBatch, 17, 192};
  std::map<std::string, int> wide_writes;  // By block.
  for (const Launch& launch : bf16_step("vit_tiny_patch16_224")) {
    for (const View& view : launch.outputs) {
      if (launch.op == &kMatmul) {
        EXPECT_EQ(view.dtype, DType::kBF16) << launch.label;
      }
      if (view.layout.shape == stream && view.dtype == DType::kF32) ++wide_writes[launch.label.substr(0, 9)];
    }
    if (launch.op != &kFused || !launch.label.starts_with("blocks.")) continue;
    if (launch.get<FusedKernel>().instructions.size() > 1 || launch.inputs.empty()) continue;
    const bool converts = launch.inputs[0].dtype != launch.outputs[0].dtype;
    EXPECT_FALSE(converts && launch.inputs[0].layout.shape.count() == stream.count()) << launch.label;
  }
  // Two sums forwards, and two backwards.
  EXPECT_EQ(wide_writes["blocks.5."], 4);
}

TEST(WeightCasts, KeepTheWeightsOwnLayout) {
  int casts = 0;
  for (const Launch& launch : bf16_step("vit_tiny_patch16_224")) {
    if (launch.op != &kFused || launch.inputs.size() != 1 || launch.inputs[0].layout.shape.count() != 192 * 768)
      continue;
    if (launch.inputs[0].dtype != DType::kF32 || launch.outputs[0].dtype != DType::kBF16) continue;
    EXPECT_TRUE(launch.inputs[0].layout.is_dense()) << launch.label;
    ++casts;
  }
  EXPECT_GE(casts, 2 * 12);
}

TEST(ResidualStream, StaysNarrowWhereThereIsNoLayerNorm) {
  for (const char* model : {"resnet18", "efficientnet_b0", "densenet121"}) {
    for (const Launch& launch : bf16_step(model)) {
      for (const auto& [buffer, dtype, layout] : launch.outputs) {
        const bool is_activation = layout.shape.rank() == 4 && layout.shape[0] == kBatch && layout.shape[1] > 2;
        EXPECT_FALSE(is_activation && dtype == DType::kF32) << model << " " << launch.label;
      }
    }
  }
}

}  // namespace
}  // namespace traind
