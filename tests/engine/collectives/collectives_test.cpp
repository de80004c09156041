#include <condition_variable>
#include <future>
#include <latch>
#include <map>

#include "engine/backends/cpu/backend.h"
#include "engine/backends/gpu/backend.h"
#include "engine/collectives/gloo.h"
#include "engine/memory/checker.h"
#include "engine/memory/planner.h"
#include "engine/nn/dropout.h"
#include "engine/nn/layers.h"
#include "engine/ops/collective.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/pooling.h"
#include "engine/runtime/executor.h"
#include "engine/tensor/random.h"
#include "engine/training/steps.h"
#include "tests/emulator/emulator.h"
#include "tests/support.h"

namespace traind {
namespace {

using testing::FloatNear;
using testing::HasSubstr;
using testing::Pointwise;

// Runs body(ranks) on a thread for each rank, connected by the real Gloo. Returns the results by rank.
template <typename Body>
auto on_ranks(int count, Body body) {
  std::mutex mutex;
  std::condition_variable posted;
  std::map<std::string, std::string> notes;
  const auto post = [&](const std::string& key, const std::string& value) {
    const std::scoped_lock lock(mutex);
    notes[key] = value;
    posted.notify_all();
  };
  const auto await = [&](const std::string& key) {
    std::unique_lock lock(mutex);
    posted.wait(lock, [&] { return notes.contains(key); });
    return notes[key];
  };
  using Result = decltype(body(std::declval<std::unique_ptr<Ranks>&>()));
  std::vector<std::unique_ptr<Ranks>> connections(count);  // None closes while another is in use.
  std::vector<std::future<Result>> threads(count);
  for (int rank = 0; rank < count; ++rank) {
    threads[rank] = std::async(std::launch::async, [&, rank] {
      return body(connections[rank] = connect_over_gloo({rank, count, "127.0.0.1", post, await}));
    });
  }
  std::vector<Result> results(count);
  std::ranges::transform(threads, results.begin(), &std::future<Result>::get);
  return results;
}

TEST(Gloo, SumsAndGathers) {
  for (const int count : {1, 2, 3, 6}) {
    on_ranks(count, [&](auto& ranks) {
      for (const int length : {1, 3, 1024, 300'001}) {
        std::vector<float> values(length);
        std::vector<float> expected(length);
        for (int i = 0; i < length; ++i) {
          values[i] = i + ranks->rank();
          expected[i] = i * count + count * (count - 1) / 2.0F;
        }
        ranks->sum(values);
        EXPECT_TRUE(values == expected) << length << " values on " << count << " ranks";
      }
      const std::vector<std::string> all = ranks->gather(std::string(ranks->rank(), '\0'));
      for (int rank = 0; rank < count; ++rank) EXPECT_EQ(all.at(rank), std::string(rank, '\0'));
      return 0;
    });
  }
}

TEST(Gloo, ARankThatLeavesIsReportedAsLost) {
  std::latch connected(2);
  on_ranks(2, [&](auto& ranks) {
    connected.arrive_and_wait();
    std::vector<float> values(4);
    if (ranks->rank() == 1) {
      ranks.reset();
    } else {
      EXPECT_THROW(ranks->sum(values), LostRank);
    }
    return 0;
  });
}

constexpr int64_t kBatch = 12;
constexpr int64_t kSize = 8;
constexpr int64_t kClasses = 3;

Model small_model(bool has_batch_norms) {
  return {
      .name = "small", .head = "head", .forward = [=](const Scope& root, Value x, const ModelOptions&) {
        for (int layer = 0; layer < 5; ++layer) {
          x = conv(root / "conv" / layer, x, {.out = 8, .kernel = 3});
          x = silu(has_batch_norms ? batch_norm(root / "norm" / layer, x) : instance_norm(root / "norm" / layer, x));
        }
        return linear(root / "head", dropout(root / "drop", global_average_pool(x), 0.25), kClasses);
      }};
}

struct Training {
  StepConfig config() const {
    StepConfig config =
        default_step(model, {.num_classes = kClasses}, {DType::kF32, {slice > 0 ? slice : share, kSize, kSize, 3}});
    config.ranks = ranks;
    config.bucket_bytes = 2000;
    return config;
  }

  // Three steps. Returns the losses, and then all state that a checkpoint would hold.
  std::vector<float> run(Backend& backend, int rank = 0) const {
    StateTable table;
    const Schedule schedule{.lr = 0.05};
    std::vector<ProgramPlan> plans;
    if (slice > 0) plans.push_back(make_plan(accumulation_graph(config(), share, table), backend, options));
    const auto last_graph = slice > 0 ? update_graph : training_graph;
    plans.push_back(make_plan(last_graph(config(), optimizer, schedule, table), backend, options));
    Allocator allocator(backend);
    State state(allocator, table);
    state.initialize(1);
    Arena arena(allocator);
    for (const ProgramPlan& plan : plans) arena.reserve(plan.arena_bytes);
    std::deque<Executor> executors;
    for (const ProgramPlan& plan : plans) executors.emplace_back(plan, state, arena);

    std::vector<float> result;
    for (int32_t step = 0; step < 3; ++step) {
      for (int32_t first = 0; first < share; first += slice > 0 ? slice : share) {
        write_samples(executors.front(), step, rank * share, first);
        executors.front().run();
      }
      if (slice > 0) {
        executors.back().write_scalar(ports::kStep, step);
        executors.back().run();
      }
      result.push_back(executors.back().read_scalar(ports::kLoss));
    }
    std::map<std::string, std::vector<float>> by_name;
    for (const StateSpec& spec : table.specs()) {
      if (spec.role != StateRole::kAccumulator) by_name[spec.name] = state.read(spec.name);
    }
    for (const auto& [name, values] : by_name) result.insert(result.end(), values.begin(), values.end());
    return result;
  }

  void write_samples(Executor& executor, int32_t step, int32_t share_begin, int32_t first) const {
    std::vector<float> samples;
    std::vector<int32_t> labels;
    for (int64_t place = 0; place < config().batch.image().shape[0]; ++place) {
      Random random{static_cast<uint64_t>(step), static_cast<uint64_t>(share_begin + first + place)};
      for (int64_t i = 0; i < kSize * kSize * 3; ++i) samples.push_back(random.normal());
      labels.push_back(random.below(kClasses));
    }
    executor.write(fields::kImage, std::as_bytes(std::span(samples)));
    executor.write(fields::kLabel, std::as_bytes(std::span(labels)));
    executor.write_scalar(ports::kStep, step);
    if (slice > 0) executor.write_scalar(ports::kFirstSample, first);
    if (ranks > 1) executor.write_scalar(ports::kShareBegin, share_begin);
  }

  // What all ranks end with.
  std::vector<float> run_on_cpus() const {
    const auto results = on_ranks(ranks, [&](auto& connected) {
      const std::unique_ptr<Backend> backend = make_cpu_backend();
      backend->join(*connected);
      return run(*backend, connected->rank());
    });
    for (const std::vector<float>& result : results) EXPECT_TRUE(result == results[0]) << "the ranks differ";
    return results[0];
  }

  Model model;
  int ranks = 1;
  int32_t share = kBatch / ranks;
  int32_t slice = 0;
  OptimizerOptions optimizer{.rule = Sgd{}, .weight_decay = 0.01, .ema = 0.9};
  PlanOptions options;
};

TEST(Buckets, RanksMakeTheUpdateOfOneDevice) {
  for (const OptimizerOptions& optimizer : {Training().optimizer, OptimizerOptions{.rule = Lars{}, .clip_norm = 0.1}}) {
    const std::vector<float> alone = Training{.model = small_model(false), .optimizer = optimizer}.run_on_cpus();
    for (const auto& [ranks, slice] : {std::pair(2, 0), {3, 0}, {2, 3}}) {
      const Training together{.model = small_model(false), .ranks = ranks, .slice = slice, .optimizer = optimizer};
      EXPECT_THAT(together.run_on_cpus(), Pointwise(FloatNear(1e-5), alone)) << ranks << " ranks, slices of " << slice;
    }
  }
}

TEST(Buckets, ABudgetRepeatsNoSumAndChangesNoBit) {
  Training training{.model = small_model(true), .ranks = 2};
  StateTable table;
  const std::unique_ptr<Backend> backend = make_cpu_backend();
  ProgramPlanner planner(training_graph(training.config(), training.optimizer, {.lr = 0.05}, table), *backend);
  const auto sums = [](const ProgramPlan& plan) {
    return std::ranges::count(plan.program.launches, &kBeginSum, &Launch::op);
  };
  EXPECT_GT(planner.smallest().recompute_fraction, 0);
  EXPECT_GT(sums(planner.fastest()), 3);
  EXPECT_EQ(sums(planner.smallest()), sums(planner.fastest()));

  const std::vector<float> fastest = training.run_on_cpus();
  training.options.arena_budget = 0;
  EXPECT_TRUE(training.run_on_cpus() == fastest);
}

class BucketPlan : public testing::Test {
 protected:
  std::vector<Launch>::iterator first(const OpDef& op) { return std::ranges::find(launches, &op, &Launch::op); }
  std::string rejection() const {
    return error_of([&] { check_plan(plan); });
  }

  const Training training{.model = small_model(true), .ranks = 2};
  StateTable table;
  ProgramPlan plan = make_plan(training_graph(training.config(), training.optimizer, {}, table), *make_cpu_backend());
  std::vector<Launch>& launches = plan.program.launches;
};

TEST_F(BucketPlan, BackwardGoesOnWhileABucketTravels) {
  EXPECT_TRUE(
      std::any_of(first(kBeginSum), first(kFinishSum), [](const Launch& launch) { return launch.flops() > 0; }));
}

TEST_F(BucketPlan, TheCheckerRefusesABucketThatIsReadBeforeItsSumHasFinished) {
  launches.erase(first(kFinishSum));
  EXPECT_THAT(rejection(), HasSubstr("while they are summed"));
}

TEST_F(BucketPlan, TheCheckerRefusesATensorInATravellingBucketsPlace) {
  const auto product =
      std::find_if(first(kBeginSum), launches.end(), [](const Launch& one) { return one.flops() > 0; });
  View& result = product->outputs[0];
  const Buffer same = plan.program.buffers[result.buffer];
  result.buffer = plan.program.add_buffer(same);
  plan.offsets.push_back(plan.arena_bytes);
  plan.offsets[first(kBeginSum)->inputs[0].buffer] = plan.arena_bytes;
  plan.arena_bytes *= 2;
  EXPECT_THAT(rejection(), HasSubstr("while they are summed"));
}

TEST_F(BucketPlan, TheCheckerRefusesARepeatedSum) {
  const Launch again = *first(kBeginSum);
  launches.insert(first(kFinishSum) + 1, again);
  EXPECT_THAT(rejection(), HasSubstr("summed twice"));
}

// The first of two ranks that have the same samples. A sum that runs too early or too late leaves values halved.
struct Twins final : Ranks {
  int rank() const override { return 0; }
  int count() const override { return 2; }
  void sum(std::span<float> values) override {
    for (float& value : values) value *= 2;
  }
  std::vector<std::string> gather(const std::string& own) override { return {own, own}; }
};

TEST(Streams, SumsAreOrderedWithTheKernelsHoweverEarlyOrLateTheirStreamRuns) {
  const ScratchFolder kernels;
  const std::vector<float> alone = Training{.model = small_model(true), .share = 2}.run_on_cpus();
  for (const bool has_communicator : {true, false}) {
    for (const bool eager : {true, false}) {
      Twins twins;
      const auto platform = emulator::make_platform({.eager_copies = eager, .has_communicator = has_communicator});
      const auto backend = gpu::make_backend(*platform, 0, {.cache_folder = kernels.path});
      backend->join(twins);
      const Training together{.model = small_model(true), .ranks = 2, .share = 2};
      EXPECT_THAT(together.run(*backend), Pointwise(FloatNear(1e-4), alone))
          << (has_communicator ? "with a library" : "through the host") << (eager ? ", early" : ", late");
    }
  }
}

}  // namespace
}  // namespace traind
