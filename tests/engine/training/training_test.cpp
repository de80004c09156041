#include <gtest/gtest.h>

#include <atomic>
#include <cmath>
#include <numbers>

#include "engine/backends/cpu/backend.h"
#include "engine/graph/boundary.h"
#include "engine/runtime/executor.h"
#include "engine/tensor/random.h"
#include "engine/training/steps.h"

// Counts the heap allocations of the whole process, libraries included.
namespace {
std::atomic<int64_t> heap_allocations = 0;
}

#ifndef __SANITIZE_ADDRESS__
// NOLINTBEGIN(readability-identifier-naming)
extern "C" void* __libc_malloc(size_t bytes);
extern "C" void* __libc_memalign(size_t alignment, size_t bytes);
// NOLINTEND(readability-identifier-naming)
extern "C" void* malloc(size_t bytes) noexcept { return ++heap_allocations, __libc_malloc(bytes); }
extern "C" void* memalign(size_t alignment, size_t bytes) noexcept {
  return ++heap_allocations, __libc_memalign(alignment, bytes);
}
extern "C" int posix_memalign(void** result, size_t alignment, size_t bytes) noexcept {
  return (*result = memalign(alignment, bytes)) == nullptr ? ENOMEM : 0;
}
#endif

namespace traind {
namespace {

constexpr int64_t kBatch = 8;
constexpr int64_t kClasses = 4;

StepConfig small_config(int64_t size) {
  StepConfig config =
      default_step(find_model("resnet18"), {.num_classes = kClasses}, {DType::kU8, {kBatch, size, size, 3}});
  config.mean = {0.4, 0.5, 0.6};
  config.std = {0.25};
  return config;
}

// One phase, set up the way a worker does it, with a fixed random batch.
struct Phase {
  Phase(const OptimizerOptions& optimizer, const Schedule& schedule)
      : training_plan(make_plan(training_graph(config, optimizer, schedule, table), *backend)),
        evaluation_plan(make_plan(evaluation_graph(config, table), *backend)) {
    state.initialize(1);
    arena.reserve(std::max(training_plan.arena_bytes, evaluation_plan.arena_bytes));
    training.emplace(training_plan, state, arena);
    evaluation.emplace(evaluation_plan, state, arena);
    Random random{7};
    for (uint8_t& value : images) value = random.below(256);
    for (int32_t& label : labels) label = random.below(kClasses);
  }

  void run(Executor& executor) {
    executor.write(fields::kImage, std::as_bytes(std::span(images)));
    executor.write(fields::kLabel, std::as_bytes(std::span(labels)));
    executor.run();
  }

  float step(int32_t steps_done) {
    training->write_scalar(ports::kStep, steps_done);
    run(*training);
    return training->read_scalar(ports::kLoss);
  }

  std::vector<float> evaluate(const char* port) {
    run(*evaluation);
    std::vector<float> values(kBatch);
    evaluation->read(port, std::as_writable_bytes(std::span(values)));
    return values;
  }

  StepConfig config = small_config(16);
  std::unique_ptr<Backend> backend = make_cpu_backend();
  StateTable table;
  ProgramPlan training_plan;
  ProgramPlan evaluation_plan;
  Allocator allocator{*backend};
  State state{allocator, table};
  Arena arena{allocator};
  std::optional<Executor> training;
  std::optional<Executor> evaluation;
  std::vector<uint8_t> images = std::vector<uint8_t>(config.batch.image().shape.count());
  std::vector<int32_t> labels = std::vector<int32_t>(kBatch);
};

TEST(Training, BothOptimisersMemoriseABatch) {
  for (const auto& [optimizer, lr] : {std::pair{OptimizerOptions{Sgd{}}, 0.01}, {OptimizerOptions{AdamW{}}, 0.001}}) {
    Phase phase(optimizer, {.lr = lr});
    const float first = phase.step(0);
    float last = first;
    for (int step = 1; step < 30; ++step) last = phase.step(step);
    EXPECT_LT(last, first / 20);
    EXPECT_EQ(phase.evaluate("rank"), std::vector<float>(kBatch, 0));
    EXPECT_EQ(phase.state.read("bn1.num_batches_tracked"), std::vector<float>{30});
  }
}

TEST(Training, EvaluationChangesNoStateAndKeepsSamplesApart) {
  Phase phase({Sgd{}}, {.lr = 0.01});
  phase.step(0);
  const std::vector<float> mean = phase.state.read("bn1.running_mean");
  const std::vector<float> before = phase.evaluate(ports::kLoss);
  std::fill(phase.images.begin() + std::ssize(phase.images) / kBatch, phase.images.end(), 0);
  const std::vector<float> after = phase.evaluate(ports::kLoss);
  EXPECT_EQ(after[0], before[0]);
  EXPECT_NE(after[1], before[1]);
  EXPECT_EQ(phase.state.read("bn1.running_mean"), mean);
}

TEST(Training, StepsAllocateNothingWhileTheRateChanges) {
  Phase phase({AdamW{}, 0.01}, {.curve = Curve::kCosine, .lr = 0.001, .steps = 10});
  phase.step(0);  // Starts the threads.
  const float first_lr = phase.training->read_scalar(ports::kLr);
  const int64_t cached = phase.allocator.stats().cached;
  const int64_t allocations = heap_allocations;
  for (int step = 1; step < 4; ++step) phase.step(step);
  EXPECT_EQ(heap_allocations, allocations);
  EXPECT_EQ(phase.allocator.stats().max_cached, cached);
  EXPECT_LT(phase.training->read_scalar(ports::kLr), first_lr);
}

TEST(Training, TheAllocatorCountsWhatThePlanPromised) {
  Phase phase({Sgd{}}, {.lr = 0.01});
  phase.step(0);
  const MemoryStats stats = phase.allocator.stats();
  EXPECT_EQ(stats.allocated, phase.table.bytes());
  EXPECT_EQ(stats.max_allocated, phase.table.bytes() + phase.training_plan.peak_live_bytes());
  EXPECT_EQ(stats.cached, phase.table.bytes() + phase.training_plan.arena_bytes);
  phase.arena.release();
  EXPECT_EQ(phase.allocator.stats().cached, phase.table.bytes());
  // Each gradient dies with its weight's update, so they are never all alive.
  EXPECT_LT(phase.training_plan.arena_bytes, phase.table.parameter_count() * 4 / 2);
}

TEST(Schedule, WarmsUpThenFollowsItsCurve) {
  const auto backend = make_cpu_backend();
  Allocator allocator(*backend);
  State state(allocator, {});
  for (const Curve curve : {Curve::kConstant, Curve::kLinear, Curve::kCosine}) {
    Graph graph;
    const Schedule schedule{curve, 0.1, 0.001, 0.02, /*first_step=*/5, /*steps=*/110, /*warmup_steps=*/10};
    output("lr", learning_rate(schedule, input(graph, "step", {DType::kI32, {}})));
    const ProgramPlan plan = make_plan(graph, *backend);
    Arena arena(allocator);
    arena.reserve(plan.arena_bytes);
    Executor executor(plan, state, arena);
    for (int step = 0; step < 110; ++step) {
      const double progress = (step - 10) / 100.0;
      const double height = curve == Curve::kConstant ? 1
                            : curve == Curve::kLinear ? 1 - progress
                                                      : (1 + std::cos(std::numbers::pi * progress)) / 2;
      const double expected = step < 10 ? 0.02 + 0.008 * step : 0.001 + 0.099 * height;
      executor.write_scalar("step", step + 5);
      executor.run();
      EXPECT_NEAR(executor.read_scalar("lr"), expected, expected * 1e-6) << "step " << step;
    }
  }
}

}  // namespace
}  // namespace traind
