#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "base/error.h"
#include "engine/backends/cpu/backend.h"
#include "engine/backends/reference/backend.h"
#include "engine/graph/boundary.h"
#include "engine/memory/placement.h"
#include "engine/ops/convolution.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/reduction.h"
#include "engine/ops/view.h"
#include "engine/passes/autodiff.h"
#include "engine/runtime/executor.h"
#include "engine/tensor/random.h"
#include "engine/training/steps.h"

namespace traind {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

Value floats(Graph& graph, const std::string& name, const Shape& shape) {
  return input(graph, name, {DType::kF32, shape});
}

ProgramPlan plan_of(const Graph& graph, const PlanOptions& options = {}) {
  return make_plan(graph, *make_reference_backend(), options);
}

int64_t count_launches(const ProgramPlan& plan, const OpDef& op) {
  return std::ranges::count(plan.program.launches, &op, &Launch::op);
}

// Runs a graph whose state is all in `table`, and whose inputs are all ones.
struct Harness {
  Harness(const Graph& graph, const StateTable& table = {})
      : plan(make_plan(graph, *backend)), state(allocator, table) {
    arena.reserve(plan.arena_bytes);
    executor.emplace(plan, state, arena);
  }

  void run() {
    for (const Buffer& buffer : plan.program.buffers) {
      const std::vector<float> ones(buffer.bytes / sizeof(float), 1);
      if (buffer.kind == BufferKind::kInput) executor->write(buffer.name, std::as_bytes(std::span(ones)));
    }
    executor->run();
  }

  std::unique_ptr<Backend> backend = make_cpu_backend();
  ProgramPlan plan;
  Allocator allocator{*backend};
  State state;
  Arena arena{allocator};
  std::optional<Executor> executor;
};

TEST(Graph, PrintsOneLineANode) {
  Graph graph;
  const Value x = floats(graph, "x", {2, 3});
  graph.set_label("head");
  output("y", sum(x, {3}));
  EXPECT_EQ(to_string(graph), "%0: f32[2,3] = input {x}\n%1: f32[3] = sum %0  # head\noutput %1 {y}  # head\n");
}

TEST(Graph, ErrorsNameTheLayerTheOpAndTheTypes) {
  Graph graph;
  const Value a = floats(graph, "a", {2, 3});
  const Value b = floats(graph, "b", {4});
  graph.set_label("layer1");
  EXPECT_THAT([&] { a + b; }, ThrowsMessage<Error>(HasSubstr("layer1: add(f32[2,3], f32[4])")));
  EXPECT_EQ(graph.node_count(), 2);
}

TEST(Verifier, RefusesAStateThatIsReadAfterItsWrite) {
  Graph graph;
  const Value weight = state(graph, "w", {DType::kF32, {2, 2}});
  const Value view = transpose(weight);
  assign(weight, weight + 1);
  verify(graph);
  output("late", view);
  EXPECT_THAT([&] { verify(graph); }, ThrowsMessage<Error>(HasSubstr("used after it was written")));
}

TEST(Autodiff, ReducesBroadcastGradients) {
  Graph graph;
  const Value x = floats(graph, "x", {4, 32, 112, 112});
  const Value mean = floats(graph, "mean", {1, 32, 1, 1});
  const Values gradients = differentiate(sum(x - mean, {}), {x, mean});
  EXPECT_EQ(gradients[0].shape(), x.shape());
  ASSERT_EQ(gradients[1].shape(), mean.shape());

  output("gradient", gradients[1]);
  Harness harness(graph);
  harness.run();
  std::vector<float> values(32);
  harness.executor->read("gradient", std::as_writable_bytes(std::span(values)));
  EXPECT_EQ(values, std::vector<float>(32, -4 * 112 * 112));
}

// A walk that followed paths rather than nodes would apply the rule 2^10000 times.
TEST(Autodiff, VisitsEachNodeOfALongResidualChainOnce) {
  static int rules_applied = 0;
  static constexpr OpDef kCounted{
      .name = "counted",
      .kind = OpKind::kElementwise,
      .infer = [](const Types& inputs, const std::any&) { return inputs; },
      .gradient = [](const Application&, const Values& dy) { return ++rules_applied, dy; },
  };
  constexpr int kDepth = 10'000;
  rules_applied = 0;
  Graph graph;
  const Value first = floats(graph, "x", {});
  Value x = first;
  for (int i = 0; i < kDepth; ++i) x = x + apply(kCounted, {x}, Elementwise{ScalarOp::kCopy}) * 1e-4;
  const int forward_nodes = graph.node_count();
  output("gradient", differentiate(x, {first})[0]);
  EXPECT_EQ(rules_applied, kDepth);
  EXPECT_LT(graph.node_count(), 2 * forward_nodes);

  Harness harness(graph);
  harness.run();
  EXPECT_NEAR(harness.executor->read_scalar("gradient"), 2.71815, 1e-3);  // (1 + 1e-4)^10000
}

TEST(Autodiff, ComputesNothingForWhatIsNotALeaf) {
  Graph graph;
  const Value images = floats(graph, "x", {1, 8, 8, 4});
  const Value features = conv(images, floats(graph, "frozen", {4, 3, 3, 4}));
  const Value weight = floats(graph, "trained", {4, 3, 3, 4});
  output("gradient", differentiate(sum(exp(conv(features, weight)), {}), {weight})[0]);
  const ProgramPlan plan = plan_of(graph);
  EXPECT_EQ(count_launches(plan, kConvWeightGradient), 1);
  EXPECT_EQ(count_launches(plan, kConvInputGradient), 0);
}

TEST(Fusion, RunsAChainAndItsReductionsAsOneKernel) {
  Graph graph;
  const Value x = floats(graph, "x", {64, 8});
  const Value y = relu(x * 2 + floats(graph, "bias", {8}));
  const Value total = sum(y, {8});
  const Value squares = sum(x * x, {8});
  output("y", y);
  output("ratio", total / squares);
  EXPECT_EQ(plan_of(graph).program.launches.size(), 2);
}

TEST(Fusion, WritesPartsStraightIntoTheirConcat) {
  Graph graph;
  const Value x = floats(graph, "x", {64, 8});
  output("total", sum(concat({exp(x), sin(x)}, 1), {}));
  const ProgramPlan plan = plan_of(graph);
  const std::vector<View>& written = plan.program.launches[0].outputs;
  ASSERT_EQ(written.size(), 2);
  EXPECT_EQ(written[0].buffer, written[1].buffer);
  EXPECT_EQ(plan.program.launches[1].inputs[0].buffer, written[0].buffer);
}

TEST(StateWrites, ComeAfterEveryReadOfTheOldValue) {
  Graph graph;
  StateTable table;
  const auto declare = [&](const char* name) { return table.declare(graph, {name, {2, 2}, StateRole::kParameter}); };
  const Value a = declare("a");
  const Value b = declare("b");
  const Value c = declare("c");
  const Value old_a = a + 0;
  output("total", sum(c, {}));
  assign(a, b);
  assign(b, old_a);
  assign(c, transpose(c) * 2);

  Harness harness(graph, table);
  harness.state.write("a", std::vector<float>{1, 2, 3, 4});
  harness.state.write("b", std::vector<float>{5, 6, 7, 8});
  harness.state.write("c", std::vector<float>{1, 2, 3, 4});
  harness.run();
  EXPECT_THAT(harness.state.read("a"), ElementsAre(5, 6, 7, 8));
  EXPECT_THAT(harness.state.read("b"), ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(harness.state.read("c"), ElementsAre(2, 6, 4, 8));
  EXPECT_EQ(harness.executor->read_scalar("total"), 10);
}

TEST(Placement, NeverOverlapsWhatIsAliveTogether) {
  for (uint64_t seed = 0; seed < 50; ++seed) {
    Random random{seed};
    std::vector<Request> requests(60);
    for (Request& request : requests) {
      const int begin = static_cast<int>(random.below(40));
      request = {1 + random.below(1000), {begin, begin + 1 + static_cast<int>(random.below(12))}};
    }
    const auto [offsets, bytes] = place(requests);
    EXPECT_GE(bytes, std::ranges::max(live_bytes_over_time(requests)));
    for (size_t a = 0; a < requests.size(); ++a) {
      EXPECT_LE(offsets[a] + requests[a].bytes, bytes);
      for (size_t b = 0; b < a; ++b) {
        const bool apart = offsets[a] + requests[a].bytes <= offsets[b] || offsets[b] + requests[b].bytes <= offsets[a];
        EXPECT_TRUE(apart || !requests[a].lifetime.overlaps(requests[b].lifetime)) << "seed " << seed;
      }
    }
  }
}

ProgramPlan resnet50_plan(DType precision) {
  StateTable table;
  const StepConfig config =
      default_step(find_model("resnet50"), {.num_classes = 1000}, {DType::kU8, {32, 224, 224, 3}});
  return plan_of(training_graph(config, {AdamW{}}, {.lr = 1e-3}, table), {.precision = precision});
}

TEST(Placement, PacksAResNetTightly) {
  const ProgramPlan plan = resnet50_plan(DType::kF32);
  EXPECT_LT(plan.arena_bytes, plan.peak_live_bytes() * 1.05);
}

TEST(Precision, HalvesActivationsAndKeepsStateAndStatisticsInFp32) {
  const ProgramPlan plan = resnet50_plan(DType::kBF16);
  EXPECT_LT(plan.peak_live_bytes(), resnet50_plan(DType::kF32).peak_live_bytes() * 0.55);
  for (const Launch& launch : plan.program.launches) {
    if (launch.op == &kConv) {
      EXPECT_EQ(launch.inputs[1].dtype, DType::kBF16);
    }
    for (const View& view : launch.outputs) {
      if (plan.program.buffers[view.buffer].kind == BufferKind::kState || view.layout.shape.rank() <= 1) {
        EXPECT_EQ(view.dtype, DType::kF32) << launch.label;
      }
    }
  }
}

}  // namespace
}  // namespace traind
