#include "engine/passes/narrow.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>

#include "engine/backends/reference/backend.h"
#include "engine/graph/boundary.h"
#include "engine/ops/attention.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/matmul.h"
#include "engine/ops/normalization.h"
#include "engine/ops/view.h"
#include "engine/passes/simplify.h"
#include "engine/runtime/executor.h"
#include "engine/training/steps.h"

namespace traind {
namespace {

// Layers over [samples, tokens, width], of which some mix the positions of each axis and some do not.
class RandomLayers {
 public:
  RandomLayers(Graph& graph, std::mt19937& random) : graph_(graph), random_(random) {}

  Value tensor(const Shape& shape) { return input(graph_, std::to_string(graph_.node_count()), {DType::kF32, shape}); }
  int64_t below(int64_t count) { return static_cast<int64_t>(random_() % count); }

  Value layer(Value x, Value earlier) {
    const Shape shape = x.shape();
    const int64_t width = shape[2];
    const auto heads = [&](Value value) { return reshape(value, {shape[0], shape[1], 2, width / 2}); };
    Shape some;
    for (const int64_t extent : shape) some.push_back(below(2) == 0 ? 1 : extent);
    switch (below(7)) {
      case 0: return reshape(gelu(matmul(reshape(x, {shape.count() / width, width}), tensor({width, width}))), shape);
      case 1: return normalize(x, moments(x, some), tensor({width}), tensor({width}), 0.1);
      case 2: return reshape(attention(heads(x), heads(earlier), heads(earlier)), shape);
      case 3: return x * broadcast(tensor(some), shape);
      case 4: return x + tensor(some);
      case 5: return reshape(sigmoid(reshape(x, {width, shape[0], shape[1]})), shape);
      default: return x + earlier;
    }
  }

 private:
  Graph& graph_;
  std::mt19937& random_;
};

std::pair<std::vector<float>, std::vector<float>> evaluate(Value one, Value other, std::mt19937& random) {
  output("one", one);
  output("other", other);
  const std::unique_ptr<Backend> backend = make_reference_backend();
  const ProgramPlan plan = make_plan(one.graph(), *backend);
  Allocator allocator(*backend);
  State state(allocator, {});
  Arena arena(allocator);
  arena.reserve(plan.arena_bytes);
  Executor executor(plan, state, arena);
  for (const Buffer& buffer : plan.program.buffers) {
    std::vector<float> values(buffer.bytes / sizeof(float));
    for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(random);
    if (buffer.kind == BufferKind::kInput) executor.write(buffer.name, std::as_bytes(std::span(values)));
  }
  executor.run();
  std::pair results{std::vector<float>(one.shape().count()), std::vector<float>(other.shape().count())};
  executor.read("one", std::as_writable_bytes(std::span(results.first)));
  executor.read("other", std::as_writable_bytes(std::span(results.second)));
  return results;
}

TEST(Narrow, ChangesNoValue) {
  int narrowed = 0;
  for (unsigned seed = 0; seed < 500; ++seed) {
    std::mt19937 random(seed);
    Graph graph;
    RandomLayers layers(graph, random);
    const Shape shape{1 + layers.below(3), 2 + layers.below(3), 2 + 2 * layers.below(3)};
    Values values{layers.tensor(shape)};
    while (values.size() < 6) values.push_back(layers.layer(values.back(), values[layers.below(std::ssize(values))]));
    const auto some_position = [&](Value x) {
      const auto axis = static_cast<int>(layers.below(3));
      return slice(x, axis, layers.below(shape[axis]), 1);
    };
    Value whole = sigmoid(some_position(values.back()));
    if (seed % 4 == 0) whole = whole + some_position(values[layers.below(6)]);

    const Value result = narrow(whole);
    narrowed += result.id() != whole.id() ? 1 : 0;
    ASSERT_EQ(result.shape(), whole.shape()) << "seed " << seed;
    const auto [found, expected] = evaluate(result, whole, random);
    ASSERT_THAT(found, testing::Pointwise(testing::FloatNear(1e-5F), expected)) << "seed " << seed;
  }
  EXPECT_GT(narrowed, 200);
}

TEST(Narrow, LeavesATransformersLastBlockOnlyItsKeysAndValuesToMakeForAllTokens) {
  const auto products_of_all_tokens = [](const std::string& pool) {
    StateTable table;
    const StepConfig config = default_step(find_model("vit_tiny_patch16_224"), {.num_classes = 10, .global_pool = pool},
                                           {DType::kF32, {2, 32, 48, 3}});
    const Graph graph = prune(prediction_graph(config, table));
    return std::ranges::count_if(graph.nodes(), [&](const Node& node) {
      return node.op == &kMatmul && graph.type(node.outputs[0]).shape[0] == int64_t{2} * 7;
    });
  };
  EXPECT_EQ(products_of_all_tokens("avg"), 12 * 4);
  EXPECT_EQ(products_of_all_tokens("token"), 11 * 4 + 1);
}

}  // namespace
}  // namespace traind
