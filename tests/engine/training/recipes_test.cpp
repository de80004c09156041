// Slicing, dropout, loss scaling and averaging, on networks small enough for the reference back end.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <map>
#include <numeric>

#include "engine/backends/reference/backend.h"
#include "engine/graph/boundary.h"
#include "engine/nn/dropout.h"
#include "engine/nn/layers.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/pooling.h"
#include "engine/optim/loss_scale.h"
#include "engine/runtime/executor.h"
#include "engine/tensor/random.h"
#include "engine/training/steps.h"

namespace traind {
namespace {

using testing::FloatNear;
using testing::Pointwise;
using Tensors = std::map<std::string, std::vector<float>>;

constexpr int64_t kBatch = 7;
constexpr int64_t kClasses = 3;
constexpr int64_t kSampleSize = 2 * 2 * 5;

Value with_dropout(const Scope& root, Value x, const ModelOptions& options) {
  const DropPath drop_path(root / "drop_path", 2, 0.4);
  x = linear(root / "stem", x, 8);
  x = drop_path(1, gelu(linear((root / "block").as_next_layer(), layer_norm(root / "norm", x, 1e-6), 8))) + x;
  return linear(root / "head", dropout(root / "drop", global_average_pool(x), 0.3), options.num_classes);
}

Value with_batch_norm(const Scope& root, Value x, const ModelOptions& options) {
  x = silu(batch_norm(root / "norm", linear(root / "stem", x, 8)));
  return linear(root / "head", global_average_pool(x), options.num_classes);
}

struct Recipe {
  Value (*network)(const Scope&, Value, const ModelOptions&) = with_dropout;
  OptimizerOptions optimizer;
  int64_t micro_batch = kBatch;
  DType precision = DType::kF32;
  Freezing freezing;
};

// Trains on one fixed batch.
class Job {
 public:
  explicit Job(const Recipe& recipe) : model_{.forward = recipe.network}, recipe_(recipe) {
    const Schedule schedule{.lr = 0.1};
    if (recipe.micro_batch == kBatch) {
      add(training_graph(config(kBatch), recipe.optimizer, schedule, table_));
    } else {
      for (int64_t first = 0; first < kBatch; first += recipe.micro_batch) {
        add(accumulation_graph(config(slice_at(first)), kBatch, table_));
      }
      add(update_graph(config(recipe.micro_batch), recipe.optimizer, schedule, table_));
    }
    add(prediction_graph(config(kBatch), table_));

    state.emplace(allocator_, table_);
    state->initialize(1);
    if (recipe.precision == DType::kF16) state->write(kLossScale, std::array{1024.0F});
    arena_.reserve(std::ranges::max(plans_, {}, &ProgramPlan::arena_bytes).arena_bytes);
    for (const ProgramPlan& plan : plans_) executors_.emplace_back(plan, *state, arena_);
    Random random{3};
    for (float& value : samples_) value = random.normal();
    for (int32_t& label : labels_) label = random.below(kClasses);
  }

  // Returns the loss.
  float step() {
    const bool is_sliced = recipe_.micro_batch < kBatch;
    for (int64_t first = 0; first < kBatch; first += recipe_.micro_batch) {
      Executor& executor = executors_[first / recipe_.micro_batch];
      executor.write(fields::kImage,
                     std::as_bytes(std::span(samples_).subspan(first * kSampleSize, slice_at(first) * kSampleSize)));
      executor.write(fields::kLabel, std::as_bytes(std::span(labels_).subspan(first, slice_at(first))));
      executor.write_scalar(ports::kStep, steps_);
      if (!is_sliced) break;
      executor.write_scalar(ports::kFirstSample, static_cast<int32_t>(first));
      executor.run();
    }
    Executor& last = executors_.end()[-2];
    last.write_scalar(ports::kStep, steps_++);
    last.run();
    return last.read_scalar(ports::kLoss);
  }

  std::vector<float> predict() {
    std::vector<float> probabilities(kBatch * kClasses);
    executors_.back().write(fields::kImage, std::as_bytes(std::span(samples_)));
    executors_.back().run();
    executors_.back().read(ports::kPredictions, std::as_writable_bytes(std::span(probabilities)));
    return probabilities;
  }

  Tensors tensors(std::initializer_list<StateRole> roles) const {
    Tensors result;
    for (const StateSpec& spec : table_.specs()) {
      if (std::ranges::count(roles, spec.role) > 0) result[spec.name] = state->read(spec.name);
    }
    return result;
  }

 private:
  int64_t slice_at(int64_t first) const { return std::min(recipe_.micro_batch, kBatch - first); }

  StepConfig config(int64_t samples) const {
    StepConfig config = default_step(model_, {kClasses}, {DType::kF32, {samples, 2, 2, 5}});
    config.precision = recipe_.precision;
    config.freezing = recipe_.freezing;
    return config;
  }

  void add(const Graph& graph) { plans_.push_back(make_plan(graph, *backend_, {.precision = recipe_.precision})); }

  Model model_;
  Recipe recipe_;
  std::unique_ptr<Backend> backend_ = make_reference_backend();
  Allocator allocator_{*backend_};
  Arena arena_{allocator_};
  StateTable table_;
  std::deque<ProgramPlan> plans_;
  std::deque<Executor> executors_;  // The slices' or the whole step's, the update's if it is apart, the prediction's.
  std::vector<float> samples_ = std::vector<float>(kBatch * kSampleSize);
  std::vector<int32_t> labels_ = std::vector<int32_t>(kBatch);
  int32_t steps_ = 0;

 public:
  std::optional<State> state;
};

void expect_near(const Tensors& actual, const Tensors& expected, float tolerance) {
  ASSERT_EQ(actual.size(), expected.size());
  for (const auto& [name, values] : expected) {
    EXPECT_THAT(actual.at(name), Pointwise(FloatNear(tolerance), values)) << name;
  }
}

TEST(Slices, EqualTheWholeBatchWithDropoutAndAShortLastSlice) {
  for (const OptimizerOptions& optimizer : {OptimizerOptions{.rule = Sgd{}, .clip_norm = 0.05, .ema = 0.5},
                                            {.rule = AdamW{}, .weight_decay = 0.1, .layer_decay = 0.5},
                                            {.rule = Lars{}, .weight_decay = 0.1}}) {
    Job whole({.optimizer = optimizer});
    Job sliced({.optimizer = optimizer, .micro_batch = 3});
    for (int step = 0; step < 3; ++step) EXPECT_NEAR(sliced.step(), whole.step(), 1e-6);
    const auto roles = {StateRole::kParameter, StateRole::kOptimizer, StateRole::kAverage};
    expect_near(sliced.tensors(roles), whole.tensors(roles), 1e-5);
  }
}

TEST(Clipping, BoundsTheUnscaledGradientInEveryMode) {
  for (const DType precision : {DType::kF32, DType::kF16}) {
    for (const int64_t micro_batch : {kBatch, int64_t{3}}) {
      Job job({.optimizer = {.rule = Sgd{}, .clip_norm = 0.05}, .micro_batch = micro_batch, .precision = precision});
      job.step();
      double squares = 0;
      for (const auto& [name, values] : job.tensors({StateRole::kOptimizer})) {
        if (name.ends_with("momentum_buffer"))
          squares += std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
      }
      EXPECT_NEAR(std::sqrt(squares), 0.05, 1e-6);
    }
  }
}

TEST(Slices, InFp16AnOverflowSkipsTheStepAndLeavesNothingBehind) {
  const OptimizerOptions optimizer{.rule = Sgd{}, .clip_norm = 100};
  const auto roles = {StateRole::kParameter};
  Job job({.network = with_batch_norm, .optimizer = optimizer, .micro_batch = 4, .precision = DType::kF16});
  const Tensors initial = job.tensors(roles);
  job.state->write(kLossScale, std::array{0x1p30F});
  EXPECT_TRUE(std::isfinite(job.step()));
  EXPECT_EQ(job.tensors(roles), initial);
  EXPECT_EQ(job.state->read(kLossScale), std::vector{0x1p29F});

  job.state->write(kLossScale, std::array{1024.0F});
  job.step();
  Job exact({.network = with_batch_norm, .optimizer = optimizer, .micro_batch = 4});
  exact.step();
  expect_near(job.tensors(roles), exact.tensors(roles), 1e-4);
}

TEST(Averages, FollowWeightsAndStatisticsAndAreWhatPredicts) {
  for (const int64_t micro_batch : {kBatch, int64_t{4}}) {
    Job job({.network = with_batch_norm, .optimizer = {.ema = 0.53}, .micro_batch = micro_batch});
    const auto roles = {StateRole::kParameter, StateRole::kStatistic};
    Tensors expected = job.tensors(roles);
    for (const float decay : {9.0F / 18, 10.0F / 19, 0.53F, 0.53F}) {  // It warms up.
      job.step();
      for (const auto& [name, values] : job.tensors(roles)) {
        std::ranges::transform(expected[name], values, expected[name].begin(),
                               [&](float average, float value) { return std::lerp(value, average, decay); });
      }
    }
    Job plain({.network = with_batch_norm});
    for (const auto& [name, values] : expected) {
      EXPECT_THAT(job.state->read(average_name(name)), Pointwise(FloatNear(1e-6), values)) << name;
      plain.state->write(name, values);
    }
    EXPECT_THAT(job.predict(), Pointwise(FloatNear(1e-6), plain.predict()));
  }
}

TEST(Freezing, AFrozenBatchNormKeepsAllItsTensors) {
  for (const Freezing& freezing : {Freezing{{"norm"}}, Freezing{.batch_norms = true}}) {
    Job job({.network = with_batch_norm, .optimizer = {.ema = 0.5}, .freezing = freezing});
    const auto roles = {StateRole::kParameter, StateRole::kStatistic, StateRole::kCounter};
    const Tensors before = job.tensors(roles);
    job.step();
    for (const auto& [name, values] : job.tensors(roles)) {
      EXPECT_EQ(values == before.at(name), name.starts_with("norm.")) << name;
    }
  }
}

// What dropout makes of ones, as [samples, features].
std::vector<float> dropout_factors(uint64_t seed, int step, const char* module, const Shape& shape) {
  Graph graph;
  StateTable table;
  Network network{graph, table, Mode::kTraining};
  network.sample_keys = sample_keys(seed, constant(graph, step), constant(graph, 0), shape[0]);
  output("y", dropout(Scope(network) / module, broadcast(constant(graph, 1), shape), 0.25));

  const auto backend = make_reference_backend();
  const ProgramPlan plan = make_plan(graph, *backend);
  Allocator allocator(*backend);
  State state(allocator, table);
  Arena arena(allocator);
  arena.reserve(plan.arena_bytes);
  Executor executor(plan, state, arena);
  executor.run();
  std::vector<float> factors(shape.count());
  executor.read("y", std::as_writable_bytes(std::span(factors)));
  return factors;
}

TEST(Dropout, DropsAtItsRateAndIndependently) {
  constexpr int64_t kFeatures = 200;
  const Shape shape{100, kFeatures};
  const std::vector<float> base = dropout_factors(0, 0, "a", shape);
  EXPECT_THAT(base, testing::Each(testing::AnyOf(0.0F, testing::FloatEq(4.0F / 3))));
  const auto shifted = [&](int64_t distance) {
    std::vector<float> result = base;
    std::ranges::rotate(result, result.begin() + distance);
    return result;
  };
  const auto dropped_in_both = [&](const std::vector<float>& other) {
    const auto both = [](float a, float b) { return a == 0 && b == 0 ? 1.0 : 0.0; };
    return std::inner_product(base.begin(), base.end(), other.begin(), 0.0, std::plus{}, both) / shape.count();
  };
  // The bounds are four standard deviations.
  EXPECT_NEAR(dropped_in_both(dropout_factors(0, 0, "a", shape)), 0.25, 0.013);
  for (const std::vector<float>& other : {dropout_factors(1, 0, "a", shape), dropout_factors(0, 1, "a", shape),
                                          dropout_factors(0, 0, "b", shape), shifted(1), shifted(kFeatures)}) {
    EXPECT_NEAR(dropped_in_both(other), 0.0625, 0.007);
  }
}

}  // namespace
}  // namespace traind
