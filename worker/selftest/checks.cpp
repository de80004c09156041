#include "worker/selftest/checks.h"

#include <fmt/format.h>

#include <numeric>

#include "base/device_name.h"
#include "base/error.h"
#include "base/text.h"
#include "engine/backends/cpu/backend.h"
#include "engine/backends/gpu/known_devices.h"
#include "engine/backends/gpu/layers/mma.h"
#include "engine/backends/gpu/platform.h"
#include "engine/backends/gpu/stream_exchange.h"
#include "engine/backends/gpu/target.h"
#include "engine/backends/reference/backend.h"
#include "engine/collectives/ranks.h"
#include "engine/conformance/check.h"
#include "engine/ops/collective.h"

namespace traind::selftest {
namespace {

// The most that distance() may give: about ten times what rounding causes in the ResNets, and more in fp32, where one
// ReLU that flips counts.
double allowed_distance(DType precision) {
  if (precision == DType::kBF16) return 0.05;
  return precision == DType::kF16 ? 0.015 : 0.003;
}

// The precision's name in a job file.
std::string_view name_of(DType precision) {
  if (precision == DType::kBF16) return "bf16";
  return precision == DType::kF16 ? "fp16" : "fp32";
}

std::string losses_of(const TrainingRun& run) { return fmt::format("{:.4f}", fmt::join(run.losses, " ")); }

// One rank that stands for two with the same values, so that an all-reduce doubles them.
struct TwinRanks final : Ranks {
  int rank() const override { return 0; }
  int count() const override { return 1; }
  int weight() const override { return 2; }
  void sum(std::span<float> values) override {
    for (float& value : values) value *= 2;
  }
  std::vector<std::string> gather(const std::string& own) override { return {own}; }
};

Outcome tracks(const TrainingRun& run, const TrainingRun& trusted, DType precision) {
  return {distance(run, trusted) <= allowed_distance(precision) ? Verdict::kPassed : Verdict::kFailed,
          fmt::format("losses {}, expected {}", losses_of(run), losses_of(trusted))};
}

bool has_matrix_kernel(const conformance::Case& subject, const gpu::DeviceInfo& device, DType precision) {
  const ProgramPlan plan = make_plan(conformance::Trial(subject).graph(), *gpu::make_target(device), {precision});
  return std::ranges::any_of(plan.program.launches,
                             [&](const Launch& launch) { return gpu::matrix_recipe(launch, device).has_value(); });
}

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
  std::vector<Model> models;  // The smallest model of each family, which has all of the family's kinds of kernel.
  for (const char* name : {"resnet18", "efficientnet_b0", "densenet121", "vit_tiny_patch16_224", "unet3d"}) {
    models.push_back(find_model(name));
  }

  std::vector<Check> checks;
  const auto add = [&](std::string_view name, auto method, const auto& subject) {
    for (const DType precision : precisions) {
      checks.push_back(in_precision(precision, name, std::bind_front(method, this, subject, precision)));
    }
  };
  if (!is_cpu) {
    checks.push_back({"libraries", std::bind_front(&Suite::check_libraries, this)});
    checks.push_back({"exchange all-reduce", std::bind_front(&Suite::check_all_reduce, this)});
  }
  for (const conformance::Case& subject : conformance::all_cases())
    add("op " + subject.name, &Suite::check_op, subject);
  if (!is_cpu && !options_.disabled.contains("matrix")) {
    std::vector<conformance::Case> cases = conformance::layer_cases();
    std::ranges::move(conformance::token_cases(), std::back_inserter(cases));
    std::ranges::move(conformance::carried_cases(), std::back_inserter(cases));
    for (const conformance::Case& subject : cases) {
      // The device is not open yet, so one that has the instructions stands for it.
      if (!has_matrix_kernel(subject, gpu::find_known_device("a100").info, DType::kBF16)) continue;
      for (const DType precision : {DType::kBF16, DType::kF16}) {
        checks.push_back(in_precision(precision, "matrix " + subject.name,
                                      std::bind_front(&Suite::check_matrix_op, this, subject, precision)));
      }
    }
  }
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
          .warn = [this](const std::string& line) { warnings_.push_back(line); },
          .abandon =
              [](const std::string& reason) {
                fmt::print(stderr, "{}\n", reason);
                std::_Exit(EXIT_FAILURE);
              },
          .disabled = options_.disabled,
          .isolate_tensors = options_.small};
}

OpenedDevice Suite::open_again(const GpuFeatures& also_disabled) {
  gpu::BackendOptions options = backend_options();
  options.pinned_choices = device().gpu->choices();
  options.disabled.insert(also_disabled.begin(), also_disabled.end());
  const size_t known = warnings_.size();
  OpenedDevice opened = open_device(options_.device, std::move(options));
  warnings_.resize(known);  // check_libraries() reports the warnings from opening a device.
  return opened;
}

Check Suite::in_precision(DType precision, std::string_view name, std::function<Outcome()> body) {
  return {fmt::format("{} {}", name_of(precision), name), [this, precision, body = std::move(body)]() -> Outcome {
            gpu::GpuBackend* const gpu = device().gpu;
            if (!gpu) return body();
            if (precision == DType::kBF16 && !gpu->driver().info().has_bf16) {
              return {Verdict::kSkipped, "the device has no bf16"};
            }
            warnings_.clear();
            Outcome outcome = body();
            if (warnings_.empty() || outcome.verdict == Verdict::kFailed) return outcome;
            return {Verdict::kFailed, fmt::format("{}", fmt::join(warnings_, "\n"))};
          }};
}

Outcome Suite::check_libraries() {
  for (const gpu::Library& library : device().gpu->driver().libraries()) {
    if (!library.problem.empty()) return {Verdict::kFailed, gpu::slowdown_warning(library)};
  }
  std::vector<std::string> versions;
  for (const gpu::Library& library : gpu::load_platform(DeviceName::parse(options_.device).platform).libraries()) {
    versions.push_back(library.problem.empty() ? library.name + " " + library.version : "no " + library.name);
  }
  return {.detail = fmt::format("{}", fmt::join(versions, ", "))};
}

// Each bucket is written just before its all-reduce and read just after, so a missing stream wait shows too.
Outcome Suite::check_all_reduce() {
  constexpr int kBuckets = kSumsInFlight + 1;
  constexpr int64_t kValues = gpu::kRelayBytes / sizeof(float) + 3;
  constexpr int64_t kBytes = kValues * sizeof(float);
  gpu::GpuBackend& backend = *device().gpu;
  std::vector<float> values(kBuckets * kValues);
  std::iota(values.begin(), values.end(), 1.0F);
  const DeviceMemory outside = backend.allocate(kBuckets * kBytes);
  const DeviceMemory buckets = backend.allocate(kBuckets * kBytes);
  backend.upload(std::as_bytes(std::span(values)), outside.get());

  TwinRanks ranks;
  std::string route = "through the vendor's library";
  const auto exchange = gpu::make_stream_exchange(backend.driver(), ranks, [&](const auto& why) { route = why; });
  const auto at = [&](const DeviceMemory& memory, int bucket) { return memory.get() + bucket * kBytes; };
  const auto floats = [&](int bucket) { return std::span(reinterpret_cast<float*>(at(buckets, bucket)), kValues); };
  for (int next = 0; next < kBuckets + kSumsInFlight; ++next) {
    if (const int done = next - kSumsInFlight; done >= 0) {
      exchange->run(kFinishSum, floats(done));
      backend.driver().copy(gpu::Stream::kCompute, at(buckets, done), at(outside, done), kBytes);
    }
    if (next >= kBuckets) continue;
    backend.driver().copy(gpu::Stream::kCompute, at(outside, next), at(buckets, next), kBytes);
    exchange->run(kBeginSum, floats(next));
  }
  std::vector<float> sums(values.size());
  backend.download(outside.get(), std::as_writable_bytes(std::span(sums)));
  exchange->check();
  ranks.sum(values);
  const auto [found, wanted] = std::ranges::mismatch(sums, values);
  if (found == sums.end()) return {.detail = route};
  return {Verdict::kFailed, fmt::format("sum {} is {}, not {} ({})", found - sums.begin(), *found, *wanted, route)};
}

Outcome Suite::check_op(const conformance::Case& subject, DType precision) {
  if (precision == DType::kF32) {
    conformance::check_fp32(subject, *device().backend,
                            *(device().gpu ? make_cpu_backend() : make_reference_backend()));
  } else {
    conformance::check_16_bits(subject, *device().backend, precision, reference::Rounding::kAlsoInside);
  }
  return {};
}

// check_op() holds only the winner of each race to the error bounds, and at these sizes any candidate may win.
Outcome Suite::check_matrix_op(const conformance::Case& subject, DType precision) {
  if (!has_matrix_kernel(subject, device().gpu->driver().info(), precision)) {
    return {Verdict::kSkipped, "traind has no kernel on this device's matrix instructions for it"};
  }
  if (!on_matrix_kernels_) {
    gpu::BackendOptions options = backend_options();
    options.prefers_matrix = true;
    on_matrix_kernels_ = open_device(options_.device, std::move(options));
    warnings_.clear();  // check_libraries() reports the warnings from opening a device.
  }
  conformance::check_16_bits(subject, *on_matrix_kernels_->backend, precision, reference::Rounding::kAlsoInside);
  return {};
}

Outcome Suite::check_replay(const Model& model, DType precision) {
  if (options_.disabled.contains("graphs")) return {Verdict::kSkipped, "graphs are turned off"};
  // A device that has given up its graphs says so only once, which may have been in an earlier check.
  OpenedDevice fresh = open_again();
  const TrainingRun replayed = train_briefly(model, *fresh.backend, {.precision = precision});
  device().gpu->pin(fresh.gpu->choices());
  const TrainingRun launched = train_briefly(model, *open_again({"graphs"}).backend, {.precision = precision});
  if (replayed == launched) return {.detail = "the same bits as plain launches"};
  return {Verdict::kFailed, fmt::format("the bits differ: losses {} from the graph, {} from plain launches",
                                        fmt::join(replayed.losses, " "), fmt::join(launched.losses, " "))};
}

Outcome Suite::check_exchange(const Model& model, DType precision) {
  TwinRanks ranks;
  const auto train_on = [&](Backend& backend, DType type) {
    const size_t known = warnings_.size();
    backend.join(ranks);
    warnings_.resize(known);  // check_all_reduce() reports whether all-reduces go through the host.
    return train_briefly(model, backend, {.precision = type}, ranks.weight());
  };
  const TrainingRun trusted = train_on(*make_cpu_backend(), DType::kF32);
  return tracks(train_on(*open_again().backend, precision), trusted, precision);
}

Outcome Suite::check_training(const Model& model, DType precision) {
  if (!trusted_runs_.contains(model.name)) {
    // The reference back end is too slow for whole models, so the CPU itself is held against its unfused plan.
    trusted_runs_[model.name] = train_briefly(model, *make_cpu_backend(), {.fuse = device().gpu != nullptr});
  }
  return tracks(train_briefly(model, *device().backend, {.precision = precision}), trusted_runs_[model.name],
                precision);
}

}  // namespace traind::selftest
