#include "worker/selftest/checks.h"

#include <fmt/format.h>

#include "base/device_name.h"
#include "base/error.h"
#include "base/text.h"
#include "engine/backends/cpu/backend.h"
#include "engine/backends/reference/backend.h"
#include "engine/collectives/ranks.h"
#include "engine/conformance/check.h"

namespace traind::selftest {
namespace {

// The most that distance() may give: about ten times what rounding causes in the ResNets, and more in fp32, where one
// ReLU that flips counts.
double allowed_distance(DType precision) {
  if (precision == DType::kBF16) return 0.05;
  return precision == DType::kF16 ? 0.015 : 0.003;
}

// As in a job file.
std::string_view name_of(DType precision) {
  if (precision == DType::kBF16) return "bf16";
  return precision == DType::kF16 ? "fp16" : "fp32";
}

std::string losses_of(const TrainingRun& run) { return fmt::format("{:.4f}", fmt::join(run.losses, " ")); }

struct OnlyRank final : Ranks {
  int rank() const override { return 0; }
  int count() const override { return 1; }
  void sum(std::span<float> /*values*/) override {}
  std::vector<std::string> gather(const std::string& own) override { return {own}; }
};

}  // namespace

Check Suite::opening() {
  return {options_.device, [this] {
            if (!device().gpu) return Outcome{.detail = "the CPU"};
            gpu::Driver& driver = device().gpu->driver();
            const gpu::DeviceInfo& info = driver.info();
            return Outcome{.detail = fmt::format("{}, {}, {}; {}", info.name, info.architecture,
                                                 format_bytes(info.memory_bytes), driver.identity())};
          }};
}

std::vector<Check> Suite::checks() {
  const bool is_cpu = DeviceName::parse(options_.device).is_cpu();
  const auto precisions = is_cpu ? std::vector{DType::kF32} : std::vector{DType::kF32, DType::kBF16, DType::kF16};
  std::vector<Model> models;  // The smallest of each family has all of its kinds of kernel.
  for (const char* name : {"resnet18", "efficientnet_b0", "densenet121", "vit_tiny_patch16_224", "unet3d"}) {
    models.push_back(find_model(name));
  }

  std::vector<Check> checks;
  const auto add = [&](std::string_view name, auto method, const auto& subject) {
    for (const DType precision : precisions) {
      checks.push_back(in_precision(precision, name, std::bind_front(method, this, subject, precision)));
    }
  };
  for (const conformance::Case& subject : conformance::all_cases())
    add("op " + subject.name, &Suite::check_op, subject);
  if (!is_cpu && !options_.small) {
    add("replay " + models.front().name, &Suite::check_replay, models.front());
    add("exchange " + models.front().name, &Suite::check_exchange, models.front());
  }
  for (const Model& model : std::span(models).first(options_.small ? 1 : models.size())) {
    add("train " + model.name, &Suite::check_training, model);
  }
  return checks;
}

OpenedDevice& Suite::device() {
  if (!device_) device_ = open_device(options_.device, backend_options());
  return *device_;
}

gpu::BackendOptions Suite::backend_options() {
  return {.cache_folder = options_.cache_folder,
          .log = [this](const std::string& line) { tuner_log_ += "\n" + line; },
          .isolate_tensors = options_.small};
}

Check Suite::in_precision(DType precision, std::string_view name, std::function<Outcome()> body) {
  return {fmt::format("{} {}", name_of(precision), name), [this, precision, body = std::move(body)]() -> Outcome {
            gpu::GpuBackend* const gpu = device().gpu;
            if (!gpu) return body();
            if (precision == DType::kBF16 && !gpu->driver().info().has_bf16) {
              return {Verdict::kSkipped, "the device has no bf16"};
            }
            tuner_log_.clear();
            const int64_t wrong_before = gpu->stats().wrong_candidates;
            Outcome outcome = body();
            if (const int64_t wrong = gpu->stats().wrong_candidates - wrong_before; wrong > 0) {
              return {Verdict::kFailed, fmt::format("{} library kernels disagree with ours{}", wrong, tuner_log_)};
            }
            return outcome;
          }};
}

Outcome Suite::check_op(const conformance::Case& subject, DType precision) {
  const std::unique_ptr<Backend> trusted = device().gpu ? make_cpu_backend() : make_reference_backend();
  conformance::check_backend(subject, *device().backend, precision, *trusted, DType::kF32);
  return {};
}

Outcome Suite::check_replay(const Model& model, DType precision) {
  const TrainingRun replayed = train_briefly(model, *device().backend, {.precision = precision});
  gpu::BackendOptions options = backend_options();
  options.pinned_choices = device().gpu->choices();
  options.capture_graphs = false;
  const TrainingRun launched =
      train_briefly(model, *open_device(options_.device, std::move(options)).backend, {.precision = precision});
  if (replayed == launched) return {.detail = "the same bits as plain launches"};
  return {Verdict::kFailed, fmt::format("the bits differ: losses {} from the graph, {} from plain launches",
                                        fmt::join(replayed.losses, " "), fmt::join(launched.losses, " "))};
}

// A sum over one rank changes nothing, but it takes the whole way through NCCL or host memory.
Outcome Suite::check_exchange(const Model& model, DType precision) {
  constexpr int kEnoughForBuckets = 2;
  const TrainingRun plain = train_briefly(model, *device().backend, {.precision = precision}, kEnoughForBuckets);
  gpu::BackendOptions options = backend_options();
  options.pinned_choices = device().gpu->choices();
  OnlyRank rank;
  const OpenedDevice joined = open_device(options_.device, std::move(options));
  try {
    joined.backend->join(rank);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kFailedPrecondition) throw;
    return {Verdict::kSkipped, error.what()};
  }
  const TrainingRun summed = train_briefly(model, *joined.backend, {.precision = precision}, kEnoughForBuckets);
  if (summed == plain) return {.detail = "the same bits as without the sums"};
  return {Verdict::kFailed, fmt::format("the bits differ: losses {} with the sums, {} without",
                                        fmt::join(summed.losses, " "), fmt::join(plain.losses, " "))};
}

Outcome Suite::check_training(const Model& model, DType precision) {
  if (!trusted_runs_.contains(model.name)) {
    // The reference back end is too slow for whole models, so the CPU itself is held against its unfused plan.
    trusted_runs_[model.name] = train_briefly(model, *make_cpu_backend(), {.fuse = device().gpu != nullptr});
  }
  const TrainingRun& trusted = trusted_runs_[model.name];
  const TrainingRun run = train_briefly(model, *device().backend, {.precision = precision});
  return {distance(run, trusted) <= allowed_distance(precision) ? Verdict::kPassed : Verdict::kFailed,
          fmt::format("losses {}, expected {}", losses_of(run), losses_of(trusted))};
}

}  // namespace traind::selftest
