// What a plan saves at every budget.

#include <gtest/gtest.h>

#include "bench/dense_sums/graph.h"
#include "engine/backends/cpu/backend.h"
#include "engine/ops/convolution.h"
#include "engine/ops/matmul.h"
#include "engine/ops/normalization.h"
#include "engine/ops/view.h"
#include "engine/runtime/executor.h"

namespace traind {
namespace {

Value floats(Graph& graph, const Shape& shape) {
  return state(graph, std::to_string(graph.node_count()), {DType::kF32, shape});
}

double peak_in_tensors(const Graph& graph, const Shape& shape) {
  return static_cast<double>(make_plan(graph, *make_cpu_backend()).peak_live_bytes()) /
         static_cast<double>(TensorType{DType::kF32, shape}.bytes());
}

TEST(DenseSums, TakeAtMostThreeTensors) {
  const TensorType tensor{DType::kF32, {128, 128, 128, 10}};
  StateTable table;
  const ProgramPlan plan = make_plan(dense_sums(tensor.shape, table), *make_cpu_backend());
  EXPECT_LE(table.bytes() + plan.arena_bytes + plan.staging_bytes, 3 * tensor.bytes());
}

TEST(DenseSums, HaveTheGradientThatAlgebraGives) {
  const auto backend = make_cpu_backend();
  StateTable table;
  const ProgramPlan plan = make_plan(dense_sums({37, 300}, table), *backend);
  Allocator allocator(*backend);
  State state(allocator, table);
  state.initialize(1);
  Arena arena(allocator);
  arena.reserve(plan.arena_bytes);
  Executor(plan, state, arena).run();
  std::vector<float> expected = state.read("x");
  for (float& value : expected) value *= 0x1p21F;
  EXPECT_EQ(state.read("gradient"), expected);
}

TEST(Rederivation, KeepsOneTensorForEachConvolutionNormAndActivation) {
  constexpr int kLayers = 30;
  const Shape shape{64, 64, 64, 8};
  Graph graph;
  const Value first = floats(graph, shape);
  Values weights;
  Value x = first;
  for (int layer = 0; layer < kLayers; ++layer) {
    x = conv(x, weights.emplace_back(floats(graph, {8, 1, 1, 8})));
    x = silu(normalize(x, moments(x, {8}), floats(graph, {8}), floats(graph, {8}), 1e-5));
  }
  const Values gradients = differentiate(sum(x * x, {}), weights);
  for (int layer = 0; layer < kLayers; ++layer) assign(weights[layer], gradients[layer]);
  EXPECT_LT(peak_in_tensors(graph, shape), kLayers + 3);
}

TEST(Rederivation, NeverReadsAStateAfterItsWrite) {
  Graph graph;
  const Value weight = floats(graph, {80, 80});
  const Value old = sin(weight);
  Value x = matmul(old, old);
  assign(weight, x);
  for (int layer = 0; layer < 20; ++layer) x = matmul(x, x);
  output("total", sum(x * old, {}));
  int sines = 0;
  const ProgramPlan plan = make_plan(graph, *make_cpu_backend());
  for (const Launch& launch : plan.program.launches) {
    if (launch.op != &kFused) continue;
    sines += std::ranges::count(launch.get<FusedKernel>().instructions, ScalarOp::kSin, &Instruction::op);
  }
  EXPECT_EQ(sines, 1);
}

TEST(Concats, ShareOneBufferWhenTheyAreNested) {
  constexpr int64_t kRows = 1 << 16;
  constexpr int64_t kLayers = 24;
  Graph graph;
  Value x = exp(floats(graph, {kRows, 8}));
  for (int layer = 1; layer < kLayers; ++layer) x = concat({x, matmul(x, floats(graph, {x.shape()[1], 8}))}, 1);
  output("total", sum(x, {}));
  EXPECT_LT(peak_in_tensors(graph, {kRows, 8}), kLayers + 2);
}

TEST(Order, DoesNotHoldAllBranchesOfAWideGraphAtOnce) {
  const Shape shape{1 << 16, 8};
  Graph graph;
  const Value x = floats(graph, shape);
  Values branches;
  while (branches.size() < 20) branches.push_back(matmul(x, floats(graph, {8, 8})));
  Value total = constant(graph, 0);
  for (const Value branch : branches) total = total + sum(matmul(branch, floats(graph, {8, 1})), {});
  output("total", total);
  EXPECT_LT(peak_in_tensors(graph, shape), 2);
}

}  // namespace
}  // namespace traind
