// Attention's gradient writes straight into the slices of a packed projection's gradient.

#include <gmock/gmock.h>

#include "engine/backends/cpu/backend.h"
#include "engine/conformance/check.h"
#include "engine/memory/planner.h"
#include "engine/ops/attention.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/matmul.h"
#include "engine/ops/reduction.h"
#include "engine/ops/view.h"
#include "engine/passes/autodiff.h"
#include "engine/training/steps.h"
#include "tests/engine/gpu/checks.h"

namespace traind {
namespace {

using conformance::Builder;
using conformance::Case;
using conformance::Trial;

// The launches of attention's gradient whose three outputs lie in one buffer.
int64_t count_packed_gradients(const Program& program) {
  return std::ranges::count_if(program.launches, [](const Launch& launch) {
    return launch.op == &kAttentionGradient &&
           std::ranges::count(launch.outputs, launch.outputs[0].buffer, &View::buffer) == 3;
  });
}

Case named(std::string_view name) {
  const std::vector<Case> cases = conformance::layer_cases();
  return cases.at(std::ranges::find(cases, name, &Case::name) - cases.begin());
}

// The last block has one query, and its packed gradient is larger than the three outputs together.
TEST(AttentionSlices, AreWrittenInPlaceInEveryBlockOfAVitButTheLast) {
  const StepConfig config =
      default_step(find_model("vit_tiny_patch16_224"), {.num_classes = 3}, {DType::kF32, {2, 32, 32, 3}});
  StateTable table;
  const Graph graph = training_graph(config, {Sgd{}}, {.lr = 0.1}, table);
  EXPECT_EQ(count_packed_gradients(make_plan(graph, *make_cpu_backend()).program), 11);
}

TEST(AttentionSlices, AreWrittenInPlaceThroughReshapes) {
  const Trial trial(named("attention, stacked"));
  EXPECT_EQ(count_packed_gradients(make_plan(trial.graph(), *make_cpu_backend()).program), 1);
}

TEST(AttentionSlices, AreCopiedIfAHeadWouldNotBeContiguous) {
  const Trial trial({"", [](Builder& b) {
                       Values qkv = split(b.input({2, 5, 2, 4, 3}), 4, 3);
                       for (Value& part : qkv) part = reshape(part, {2, 5, 2, 4});
                       return attention(qkv[0], qkv[1], qkv[2]);
                     }});
  EXPECT_EQ(count_packed_gradients(make_plan(trial.graph(), *make_cpu_backend()).program), 0);
}

// A packed gradient that is used before and after a much larger product.
Value gradient_used_twice(Builder& b) {
  const auto noise = [&](const Shape& shape) { return cast(b.integers(shape, 16, DType::kU8), b.dtype()) / 8 - 1; };
  const Value packed = noise({2, 32, 6, 16});
  const Values qkv = split(packed, 2, 3);
  const Value loss = sum(sin(attention(qkv[0], qkv[1], qkv[2])), {});
  const Value gradient = reshape(differentiate(loss, {packed}).front(), {64, 96});
  const Value narrow = matmul(gradient, noise({96, 1}));
  const Value wide = matmul(narrow, noise({1, 2048}));
  return sum(gradient * matmul(wide, noise({2048, 1})), {96});
}

TEST(AttentionSlices, AreRecomputedToTheSameBits) {
  const Trial trial({"", gradient_used_twice});
  const auto cpu = make_cpu_backend();
  const gpu::EmulatedGpu gpu;
  for (Backend* backend : std::initializer_list<Backend*>{cpu.get(), gpu.backend.get()}) {
    ProgramPlanner planner(trial.graph(), *backend);
    const int64_t budget = planner.smallest().arena_bytes;
    ASSERT_EQ(count_packed_gradients(planner.within(budget).program), 2);
    EXPECT_NO_THROW(conformance::compare(trial.run(*backend, {.arena_budget = budget}), trial.run(*backend), 0));
  }
}

struct IdleKernel final : Kernel {
  void run(const Addresses& /*addresses*/) override {}
};

TEST(AttentionSlices, TheTunerExcludesKernelsThatMissThem) {
  gpu::GpuBackend* backend = nullptr;
  const auto candidates = [&](gpu::Driver& /*driver*/, const Launch& launch) -> std::vector<gpu::Candidate> {
    if (launch.op != &kAttentionGradient) return {};
    // It writes all of the first sample's dv, and nothing of the second's.
    Launch short_of_one = launch;
    short_of_one.outputs[2].layout.strides[0] = 0;
    return {{"right", [&backend, launch] { return backend->compile(launch); }},
            {"idle", [] { return std::make_unique<IdleKernel>(); }},
            {"short", [&backend, short_of_one] { return backend->compile(short_of_one); }}};
  };
  std::vector<std::string> log;
  const gpu::EmulatedGpu gpu({.reversed = true, .candidates = candidates},
                             {.log = [&](const std::string& line) { log.push_back(line); }});
  backend = gpu.backend.get();
  Trial(named("attention, packed")).run(*backend);
  EXPECT_EQ(backend->stats().wrong_candidates, 2);
  EXPECT_THAT(log, testing::Contains(testing::ContainsRegex("short is excluded.*output 2 has -?nan")));
  EXPECT_THAT(backend->choices(), testing::Contains(testing::Key(testing::HasSubstr(">f32[2,17,3,16]+96*"))));
}

}  // namespace
}  // namespace traind
