#include <gmock/gmock.h>

#include <cmath>
#include <fstream>
#include <numeric>

#include "base/error.h"
#include "engine/backends/cpu/backend.h"
#include "engine/backends/gpu/target.h"
#include "engine/backends/gpu/unit.h"
#include "engine/backends/reference/backend.h"
#include "engine/graph/boundary.h"
#include "engine/nn/layers.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/matmul.h"
#include "engine/ops/pooling.h"
#include "engine/optim/loss_scale.h"
#include "engine/runtime/executor.h"
#include "engine/training/steps.h"
#include "tests/engine/gpu/checks.h"

namespace traind::gpu {
namespace {

namespace fs = std::filesystem;
using testing::_;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pair;

struct TemporaryFolder {
  TemporaryFolder() {
    std::string name = testing::TempDir() + "traind-gpu-XXXXXX";
    path = mkdtemp(name.data());
  }
  ~TemporaryFolder() { fs::remove_all(path); }

  fs::path path;
};

// Shared by the tests that run one model on several back ends.
const TemporaryFolder kKernelCache;

// A stem, a pool, and a residual block with a strided shortcut.
Value narrow_resnet(const Scope& root, Value x, const ModelOptions& options) {
  x = relu(batch_norm(root / "bn1", conv(root / "conv1", x, {.out = 8, .kernel = 3})));
  x = max_pool(x, {.kernel = 3, .stride = 2, .padding = 1});
  Value y = relu(batch_norm(root / "bn2", conv(root / "conv2", x, {.out = 16, .kernel = 3, .stride = 2})));
  y = batch_norm(root / "bn3", conv(root / "conv3", y, {.out = 16, .kernel = 3}));
  x = batch_norm(root / "bn4", conv(root / "conv4", x, {.out = 16, .kernel = 1, .stride = 2}));
  return linear(root / "fc", global_average_pool(relu(x + y)), options.num_classes);
}

// One phase of a job. Each step has a batch of its own, in which brightness tells the class.
struct Job {
  static constexpr int kBatch = 8;
  static constexpr int kClasses = 4;

  static StepConfig config_of(const Model& model, DType precision) {
    StepConfig config = default_step(model, {kClasses}, {DType::kU8, {kBatch, 12, 12, 3}});
    config.mean = {0.4, 0.5, 0.6};
    config.std = {0.25};
    config.precision = precision;
    return config;
  }

  Job(Backend& backend, DType precision)
      : config(config_of(model, precision)),
        training_plan(make_plan(training_graph(config, {Sgd{}}, {.lr = 0.05}, table), backend, {precision})),
        allocator(backend) {
    state.initialize(1);
    arena.reserve(training_plan.arena_bytes);
    training.emplace(training_plan, state, arena);
  }

  void write_batch(int32_t step) {
    Executor& executor = *training;
    Random random{static_cast<uint64_t>(step)};
    std::vector<int32_t> labels(kBatch);
    std::vector<uint8_t> images(config.batch.image().shape.count());
    for (int i = 0; i < kBatch; ++i) labels[i] = (i + step) % kClasses;
    for (size_t i = 0; i < images.size(); ++i) images[i] = labels[i * kBatch / images.size()] * 50 + random.below(100);
    executor.write(fields::kImage, std::as_bytes(std::span(images)));
    executor.write(fields::kLabel, std::as_bytes(std::span(labels)));
    executor.write_scalar(ports::kStep, step);
  }

  Ticket start(int32_t step) {
    write_batch(step);
    return training->run();
  }

  // The losses, each collected after the next step has started, or else at once.
  std::vector<float> train(int steps, bool overlapped = true) {
    std::vector<float> losses;
    std::optional<Ticket> pending;
    for (int step = 0; step < steps; ++step) {
      const Ticket ticket = start(step);
      const std::optional<Ticket> due = overlapped ? std::exchange(pending, ticket) : ticket;
      if (due) losses.push_back(training->read_scalar(*due, ports::kLoss));
    }
    if (pending) losses.push_back(training->read_scalar(*pending, ports::kLoss));
    return losses;
  }

  std::map<std::string, std::vector<float>> tensors(std::initializer_list<StateRole> roles) const {
    std::map<std::string, std::vector<float>> result;
    for (const StateSpec& spec : table.specs()) {
      if (std::ranges::count(roles, spec.role) > 0) result[spec.name] = state.read(spec.name);
    }
    return result;
  }

  Model model{.forward = narrow_resnet};
  StepConfig config;
  StateTable table;
  ProgramPlan training_plan;
  Allocator allocator;
  State state{allocator, table};
  Arena arena{allocator};
  std::optional<Executor> training;
};

TEST(Training, TracksTheCpuInEveryPrecision) {
  const auto losses_on = [](Backend& backend, DType precision) {
    Job job(backend, precision);
    // The first scale is meant to overflow, and the skipped steps would put fp16 behind.
    if (precision == DType::kF16) job.state.write(kLossScale, std::array{1024.0F});
    return job.train(12);
  };
  const auto near = [](const std::vector<float>& losses, float error) {
    return testing::Pointwise(testing::FloatNear(error), losses);
  };
  const std::vector<float> on_cpu = losses_on(*make_cpu_backend(), DType::kF32);
  ASSERT_LT(on_cpu.back(), on_cpu.front() / 2);
  const EmulatedGpu gpu({}, {.cache_folder = kKernelCache.path});
  EXPECT_THAT(losses_on(*gpu.backend, DType::kF32), near(on_cpu, 1e-4));

  // Rounding to 16 bits moves the losses by itself, so the closer match is with the reference, which rounds alike.
  for (const DType precision : {DType::kBF16, DType::kF16}) {
    const EmulatedGpu fresh({}, {.cache_folder = kKernelCache.path});
    const std::vector<float> losses = losses_on(*fresh.backend, precision);
    EXPECT_THAT(losses, near(on_cpu, 0.05)) << to_string(precision);
    EXPECT_THAT(losses, near(losses_on(*make_reference_backend(), precision), 0.005)) << to_string(precision);
  }
}

TEST(Training, NoWayOfRunningChangesABit) {
  const auto outcome = [](const emulator::Options& device, BackendOptions options, bool overlapped) {
    options.cache_folder = kKernelCache.path;
    const EmulatedGpu gpu(device, options);
    Job job(*gpu.backend, DType::kBF16);
    const std::vector<float> losses = job.train(4, overlapped);
    return std::pair(losses, job.tensors({StateRole::kParameter, StateRole::kStatistic, StateRole::kOptimizer}));
  };
  const auto plain = outcome({}, {.disabled = {"graphs"}}, false);
  EXPECT_EQ(outcome({}, {}, true), plain);
  EXPECT_EQ(outcome({.reversed = true, .eager_copies = true}, {}, true), plain);
  EXPECT_EQ(outcome({}, {.isolate_tensors = true}, true), plain);
}

TEST(Training, ATimedRunIsAStepLikeAnyOther) {
  const auto check = [](Backend& backend) {
    Job job(backend, DType::kF32);
    std::vector<float> losses = job.train(1);
    job.write_batch(1);
    const std::vector<double> seconds = job.training->run_timed();
    losses.push_back(job.training->read_scalar(ports::kLoss));
    losses.push_back(job.training->read_scalar(job.start(2), ports::kLoss));
    EXPECT_EQ(losses, Job(backend, DType::kF32).train(3));
    EXPECT_EQ(seconds.size(), job.training_plan.program.launches.size());
    EXPECT_THAT(seconds, testing::Each(testing::Gt(0)));
  };
  check(*make_reference_backend());
  check(*EmulatedGpu({}, {.cache_folder = kKernelCache.path}).backend);
}

TEST(Training, LoadingChangesNoStateAndTheCountsMatchThePlan) {
  const EmulatedGpu gpu({}, {.cache_folder = kKernelCache.path});
  Job job(*gpu.backend, DType::kBF16);
  EXPECT_THAT(job.state.read("bn1.num_batches_tracked"), ElementsAre(0));
  job.train(3);
  EXPECT_THAT(job.state.read("bn1.num_batches_tracked"), ElementsAre(3));

  const MemoryStats stats = job.allocator.stats();
  Driver& driver = gpu.backend->driver();
  EXPECT_EQ(stats.allocated, job.table.bytes());
  EXPECT_EQ(stats.max_allocated, job.table.bytes() + job.training_plan.peak_live_bytes());
  EXPECT_EQ(stats.max_cached, job.table.bytes() + job.arena.bytes());
  EXPECT_EQ(stats.cached, driver.info().memory_bytes - driver.free_bytes());

  const auto absent = make_target(driver.info(), gpu.platform.get());
  const Graph graph = training_graph(job.config, {Sgd{}}, {.lr = 0.05}, job.table);
  EXPECT_EQ(make_plan(graph, *absent, {DType::kBF16}).offsets, job.training_plan.offsets);
}

TEST(Training, AnFp16OverflowSkipsTheStepAndHalvesTheScale) {
  const EmulatedGpu gpu({}, {.cache_folder = kKernelCache.path});
  Job job(*gpu.backend, DType::kF16);
  job.state.write(kLossScale, std::array{1024.0F});
  const auto initial = job.tensors({StateRole::kParameter});
  job.train(1);
  EXPECT_NE(job.tensors({StateRole::kParameter}), initial);

  job.state.write(kLossScale, std::array{0x1p30F});
  auto expected = job.tensors({StateRole::kParameter, StateRole::kOptimizer});
  expected[kLossScale] = {0x1p29F};
  expected["loss_scale_streak"] = {0};
  EXPECT_TRUE(std::isfinite(job.train(1)[0]));
  EXPECT_EQ(job.tensors({StateRole::kParameter, StateRole::kOptimizer}), expected);
}

// A graph from the input "x" to the output "y", alone on a back end unless it is given another's arena.
struct Function {
  Function(Backend& backend, const Shape& shape, const std::function<Value(Value x, StateTable& table)>& body)
      : allocator(backend), x(shape.count()) {
    Graph graph;
    const Value result = body(input(graph, "x", {DType::kF32, shape}), table);
    output("y", result);
    y.resize(result.shape().count());
    plan = make_plan(graph, backend);
    state.emplace(allocator, table);
    state->initialize(1);
    arena.reserve(plan.arena_bytes);
    std::iota(x.begin(), x.end(), 1);
  }

  Ticket start(Arena& shared) {
    if (!executor) executor.emplace(plan, *state, shared);
    executor->write("x", std::as_bytes(std::span(x)));
    return executor->run();
  }

  std::vector<float> collect(Ticket ticket) {
    executor->read(ticket, "y", std::as_writable_bytes(std::span(y)));
    return y;
  }

  std::vector<float> run() { return collect(start(arena)); }

  StateTable table;
  ProgramPlan plan;
  Allocator allocator;
  std::optional<State> state;
  Arena arena{allocator};
  std::optional<Executor> executor;
  std::vector<float> x;
  std::vector<float> y;
};

Value doubled(Value x, StateTable& /*table*/) { return x * 2; }

TEST(Tickets, KeepTheLastTwoRunsOnEveryBackEnd) {
  const EmulatedGpu gpu({}, {.cache_folder = kKernelCache.path});
  const EmulatedGpu eager({.eager_copies = true}, {.cache_folder = kKernelCache.path});
  const auto cpu = make_cpu_backend();
  for (Backend* backend : std::array<Backend*, 3>{gpu.backend.get(), eager.backend.get(), cpu.get()}) {
    Function function(*backend, {1}, doubled);
    std::vector<Ticket> tickets;
    for (const float x : {1.0F, 2.0F, 3.0F}) {
      function.x = {x};
      tickets.push_back(function.start(function.arena));
    }
    EXPECT_THROW(function.collect(tickets[0]), Error);
    EXPECT_THAT(function.collect(tickets[2]), ElementsAre(6));
    EXPECT_THAT(function.collect(tickets[1]), ElementsAre(4));
  }
}

// The small program's slot lies inside the large one's tensors.
TEST(Tickets, ProgramsMayTakeTurnsInOneArenaWithoutWaiting) {
  const EmulatedGpu gpu({.eager_copies = true}, {.cache_folder = kKernelCache.path});
  Function large(*gpu.backend, {4096}, doubled);
  Function small(*gpu.backend, {1}, doubled);
  const std::vector<float> expected = large.run();
  small.x = {-5};
  for (int round = 0; round < 2; ++round) {
    const Ticket first = large.start(large.arena);
    const Ticket second = small.start(large.arena);
    EXPECT_EQ(large.collect(first), expected);
    EXPECT_THAT(small.collect(second), ElementsAre(-10));
  }
}

// The emulator copies as late as it may, so a change before the wait shows that the bytes were not staged.
TEST(Backend, UploadsStraightFromPinnedMemory) {
  const EmulatedGpu gpu({}, {.cache_folder = kKernelCache.path});
  Function function(*gpu.backend, {1}, doubled);
  Executor executor(function.plan, *function.state, function.arena);
  std::pmr::vector<float> x(1, gpu.backend->pinned_memory());
  executor.write_pinned("x", std::as_bytes(std::span(x)));
  const Ticket ticket = executor.run();
  x[0] = 3;
  executor.wait_for_uploads();
  x[0] = 5;
  EXPECT_EQ(executor.read_scalar(ticket, "y"), 6);
}

TEST(Backend, MovesMoreThanItsPinnedBufferHolds) {
  const EmulatedGpu gpu;
  std::vector<int32_t> values(2'500'001);
  const DeviceMemory memory = gpu.backend->allocate(std::ssize(values) * 4);
  std::vector<int32_t> returned(values.size(), 1);
  gpu.backend->download(memory.get(), std::as_writable_bytes(std::span(returned)));
  EXPECT_TRUE(returned == values);
  std::iota(values.begin(), values.end(), 0);
  gpu.backend->upload(std::as_bytes(std::span(values)), memory.get());
  gpu.backend->download(memory.get(), std::as_writable_bytes(std::span(returned)));
  EXPECT_TRUE(returned == values);
}

// Runs two programs with the same one kernel, and says how many kernels had to be compiled.
int64_t compiled_with(const fs::path& cache, int lanes = 32) {
  const EmulatedGpu gpu({.lanes = lanes}, {.cache_folder = cache});
  Function function(*gpu.backend, {2}, doubled);
  Function twin(*gpu.backend, {2}, doubled);
  EXPECT_THAT(function.run(), ElementsAre(2, 4));
  EXPECT_THAT(twin.run(), ElementsAre(2, 4));
  EXPECT_EQ(gpu.backend->stats().loaded_kernels, 1);
  return gpu.backend->stats().compiled_kernels;
}

TEST(Cache, CompilesOncePerArchitectureAndMendsDamage) {
  const TemporaryFolder folder;
  const fs::path cache = folder.path / "not" / "yet";
  EXPECT_EQ(compiled_with(cache), 1);
  EXPECT_EQ(compiled_with(cache), 0);

  const fs::path entry = fs::directory_iterator(cache / "kernels")->path();
  std::fstream(entry).seekp(200) << "damage";
  EXPECT_EQ(compiled_with(cache), 1);
  fs::resize_file(entry, 5);
  EXPECT_EQ(compiled_with(cache), 1);
  EXPECT_EQ(compiled_with(cache), 0);
  EXPECT_EQ(compiled_with(cache, 64), 1);
  EXPECT_EQ(std::distance(fs::directory_iterator(cache / "kernels"), {}), 2);
}

TEST(Cache, AFolderThatCannotBeWrittenIsNoFailure) {
  const TemporaryFolder folder;
  std::ofstream(folder.path / "file") << "in the way";
  EXPECT_EQ(compiled_with(folder.path / "file" / "cache"), 1);
}

// A vendor's library for [8,8] times [8,8], whose kernels take as long as they have blocks.
class Tuning : public testing::Test {
 protected:
  static constexpr const char* kRight = "for (int k = 0; k < 8; ++k) sum += a[t / 8 * 8 + k] * b[k * 8 + t % 8];";
  static constexpr const char* kTransposed = "for (int k = 0; k < 8; ++k) sum += a[t / 8 * 8 + k] * b[t % 8 * 8 + k];";

  class FakeKernel final : public Kernel {
   public:
    FakeKernel(Driver& driver, const std::string& body, uint32_t blocks) : driver_(driver), blocks_(blocks) {
      const std::array source{
          "KERNEL(32)(const float* a, const float* b, float* y, float* workspace) {"
          "for (int t = threadIdx.x; t < 64; t += 32) { float sum = 0; " +
          body + " y[t] = workspace[t] = sum; } }"};
      static std::map<std::string, std::string> binaries;
      std::string& binary = binaries[body];
      if (binary.empty())
        binary = emulator::make_platform()->compiler().compile(assemble_unit(source, driver.info()), {});
      module_ = driver.load(binary);
      function_ = module_->find(entry_name(source[0]));
    }

    void run(const Addresses& at) override {
      driver_.launch(function_, {{blocks_, 1, 1}, 32},
                     std::array{at.inputs[0], at.inputs[1], at.outputs[0], at.workspace}, {});
    }

   private:
    Driver& driver_;
    uint32_t blocks_;
    std::unique_ptr<Module> module_;
    Module::Function function_;
  };

  struct Offer {
    std::string name;
    std::string body;  // Empty: it cannot be built.
    uint32_t blocks;
  };

  struct Outcome {
    Choices choices;
    BackendStats stats;
  };

  // Runs (x w) w, checks the result and the weight, and tells what the tuner did.
  Outcome run(const std::vector<Offer>& offers, const Choices& pinned = {},
              Initializer weights = {Initializer::kNormal, 1}) {
    const auto candidates = [&](Driver& driver, const Launch& /*launch*/) {
      std::vector<Candidate> result(offers.size());
      std::ranges::transform(offers, result.begin(), [&](const Offer& offer) {
        return Candidate{offer.name, [&] {
                           if (offer.body.empty()) fail(ErrorCode::kUnimplemented, "not on this device");
                           return std::make_unique<FakeKernel>(driver, offer.body, offer.blocks);
                         }};
      });
      return result;
    };
    const auto twice = [&](Value x, StateTable& table) {
      const Value w = table.declare(x.graph(), {"w", {8, 8}, StateRole::kParameter, weights});
      return matmul(matmul(x, w), w);
    };
    log_.clear();
    const EmulatedGpu gpu({.candidates = candidates, .library_workspace_bytes = 256},
                          {cache_.path, pinned, [&](const std::string& line) { log_.push_back(line); }});
    const auto cpu = make_cpu_backend();
    Function function(*gpu.backend, {8, 8}, twice);
    Function trusted(*cpu, {8, 8}, twice);
    EXPECT_THAT(function.run(), testing::Pointwise(testing::FloatNear(0.01), trusted.run()));
    EXPECT_EQ(function.state->read("w"), trusted.state->read("w"));
    EXPECT_EQ(function.allocator.stats().max_cached, function.table.bytes() + function.plan.arena_bytes);
    return {gpu.backend->choices(), gpu.backend->stats()};
  }

  const std::vector<Offer> offers_{
      {"slow", kRight, 50}, {"wrong", kTransposed, 1}, {"idle", "return;", 1}, {"broken", "", 1}, {"quick", kRight, 1}};
  TemporaryFolder cache_;
  std::vector<std::string> log_;
};

TEST_F(Tuning, TakesTheFastestThatAgreesAndRemembersIt) {
  const Outcome first = run(offers_);
  EXPECT_THAT(first.choices, ElementsAre(Pair("matmul f32[8,8] f32[8,8] >f32[8,8]", "quick")));
  EXPECT_EQ(first.stats.tuned_launches, 1);
  EXPECT_EQ(first.stats.wrong_candidates, 2);
  EXPECT_THAT(log_,
              ElementsAre(HasSubstr("wrong is excluded: it disagrees"), HasSubstr("idle is excluded: it disagrees"),
                          HasSubstr("broken cannot be used: not on this device"),
                          HasSubstr("tuned matmul f32[8,8] f32[8,8] >f32[8,8]: quick ")));

  const Outcome second = run(offers_);
  EXPECT_EQ(second.choices, first.choices);
  EXPECT_EQ(second.stats.tuned_launches, 0);
  EXPECT_LT(second.stats.loaded_kernels, first.stats.loaded_kernels);
}

TEST_F(Tuning, KeepsOurKernelWhenNoOtherIsRightAndFaster) {
  EXPECT_THAT(run({offers_[0], offers_[1]}).choices, ElementsAre(Pair(_, "traind")));
  EXPECT_THAT(run({}).choices, ElementsAre(Pair(_, "traind")));
}

TEST_F(Tuning, APinnedChoiceBeatsTheCacheWhileItIsOnOffer) {
  Choices pinned = run(offers_).choices;
  for (const char* name : {"slow", "traind"}) {
    pinned.begin()->second = name;
    EXPECT_EQ(run(offers_, pinned).choices, pinned);
  }
  pinned.begin()->second = "withdrawn";
  EXPECT_THAT(run(offers_, pinned).choices, ElementsAre(Pair(_, "quick")));
  EXPECT_THAT(log_, testing::Contains(HasSubstr("\"withdrawn\" is no longer available")));
}

// On zeros the wrong kernel would agree, and win. run() sees that the weights are zero again afterwards.
TEST_F(Tuning, ChecksOnSeededWeightsInPlaceOfZeros) {
  EXPECT_THAT(run(offers_, {}, {Initializer::kConstant, 0}).choices, ElementsAre(Pair(_, "quick")));
  EXPECT_THAT(log_, testing::Contains(HasSubstr("wrong is excluded: it disagrees")));
}

}  // namespace
}  // namespace traind::gpu
