#include "worker/selftest/training.h"

#include <fmt/format.h>
#include <xxhash.h>

#include <cmath>

#include "base/error.h"
#include "engine/optim/loss_scale.h"
#include "engine/runtime/executor.h"
#include "engine/tensor/random.h"
#include "engine/training/steps.h"

namespace traind::selftest {
namespace {

constexpr int kSteps = 3;
const Shape kImages{8, 32, 32, 3};
const Shape kVolumes{2, 8, 8, 8, 1};
constexpr int64_t kClasses = 10;
constexpr double kLr = 0.001;
constexpr double kLrForVolumes = 1;  // The gradients of so many voxels nearly cancel, and the loss must fall clearly.
constexpr float kScaleWithoutOverflow = 128;  // From its usual start, fp16 would skip the first steps.
constexpr float kInsteadOfZero = 0.1F;        // A norm that starts at zero would hide its branch.
// With scales of 1 and so few values to a channel, an EfficientNet's norms amplify rounding until no two orders of
// summation give like losses. Smaller ones keep its activations nearly linear.
constexpr float kInsteadOfOne = 0.3F;

void initialize(State& state) {
  state.initialize(0);
  for (const StateSpec& spec : state.table().specs()) {
    if (spec.name == kLossScale) state.write(spec.name, std::span(&kScaleWithoutOverflow, 1));
    if (spec.role != StateRole::kParameter) continue;
    const auto fill = [&](float value) { state.write(spec.name, std::vector(spec.shape.count(), value)); };
    if (spec.initializer.scale == 0) fill(kInsteadOfZero);
    if (spec.initializer.scale == 1 && spec.shape.rank() == 1) fill(kInsteadOfOne);
  }
}

uint64_t hash_of(const State& state, Backend& backend) {
  uint64_t hash = 0;
  std::vector<std::byte> bytes;
  for (const StateSpec& spec : state.table().specs()) {
    bytes.resize(spec.shape.count() * sizeof(float));
    backend.download(state.address(spec.name), bytes);
    hash = XXH3_64bits_withSeed(bytes.data(), bytes.size(), hash);
  }
  return hash;
}

}  // namespace

TrainingRun train_briefly(const Model& model, Backend& backend, const PlanOptions& options, int ranks) {
  const bool volumes = model.spatial_axes == 3;
  const std::vector<int64_t> filters = volumes ? std::vector<int64_t>{8, 16} : std::vector<int64_t>{};
  StepConfig config =
      default_step(model, {.num_classes = kClasses, .filters = filters}, {DType::kU8, volumes ? kVolumes : kImages});
  config.mean = {0.5};
  config.std = {0.3};
  config.precision = options.precision;
  config.ranks = ranks;
  StateTable table;
  const Graph graph =
      training_graph(config, {.rule = Sgd{}}, {.lr = volumes ? kLrForVolumes : kLr, .steps = kSteps}, table);
  const ProgramPlan plan = make_plan(graph, backend, options);

  Allocator allocator(backend);
  State state(allocator, table);
  initialize(state);
  Arena arena(allocator);
  arena.reserve(plan.arena_bytes);
  Executor executor(plan, state, arena);

  Random random{0};
  std::vector<std::byte> pixels(config.batch.image().bytes());
  std::ranges::generate(pixels, [&] { return static_cast<std::byte>(random.below(256)); });
  const Field& target = *config.batch.find(config.task->target);
  // Labels of any integer type are little-endian, so one below 256 is its first byte.
  std::vector<std::byte> labels(target.type.bytes());
  for (size_t at = 0; at < labels.size(); at += size_of(target.type.dtype)) {
    labels[at] = static_cast<std::byte>(random.below(kClasses));
  }

  // As in a job, a step is queued before the one before it is read.
  const auto start = [&](int32_t step) {
    executor.write(fields::kImage, pixels);
    executor.write(target.name, labels);
    executor.write_scalar(ports::kStep, step);
    if (ranks > 1) executor.write_scalar(ports::kShareBegin, int32_t{0});
    return executor.run();
  };
  TrainingRun run;
  Ticket latest = start(0);
  for (int32_t step = 1; step < kSteps; ++step) {
    run.losses.push_back(executor.read_scalar(std::exchange(latest, start(step)), ports::kLoss));
  }
  run.losses.push_back(executor.read_scalar(latest, ports::kLoss));
  run.state_hash = hash_of(state, backend);
  return run;
}

double distance(const TrainingRun& run, const TrainingRun& trusted) {
  const double fall = trusted.losses.front() - trusted.losses.back();
  if (!(fall > 0)) fail(ErrorCode::kInternal, "the CPU's loss does not fall: {}", fmt::join(trusted.losses, ", "));
  double largest = 0;
  for (size_t step = 0; step < trusted.losses.size(); ++step) {
    const double difference = std::abs(run.losses[step] - trusted.losses[step]);
    if (std::isnan(difference)) return INFINITY;
    largest = std::max(largest, difference);
  }
  return largest / fall;
}

}  // namespace traind::selftest
