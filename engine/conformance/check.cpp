#include "engine/conformance/check.h"

#include <cmath>
#include <numeric>

#include "base/error.h"
#include "engine/backends/reference/backend.h"
#include "engine/conformance/launch_check.h"

namespace traind::conformance {
namespace {

constexpr int64_t kGuardBytes = 256;

double dot(const std::vector<double>& a, const std::vector<double>& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

}  // namespace

void compare(const Results& actual, const Results& expected, double tolerance) {
  for (size_t index = 0; index < expected.size(); ++index) {
    const auto& [name, values] = expected[index];
    double largest = 0;
    for (const double value : values) largest = std::max(largest, std::abs(value));
    for (size_t i = 0; i < values.size(); ++i) {
      const double found = actual[index].second[i];
      if (!(std::abs(found - values[i]) <= tolerance * largest)) {
        fail(ErrorCode::kInternal, "element {} of {} is {}, not {}", i, name, found, values[i]);
      }
    }
  }
}

void check_fp32(const Case& subject, Backend& backend, Backend& trusted) {
  const Trial trial(subject);
  const Results expected = trial.run(trusted);
  const Results guarded = trial.run(backend, {.reuse_buffers = false, .guard_bytes = kGuardBytes});
  compare(guarded, expected, kFp32Tolerance);
  compare(trial.run(backend), guarded, 0);
}

void check_16_bits(const Case& subject, Backend& backend, DType precision, reference::Rounding rounding) {
  const Trial trial(subject);
  // Without reuse, every launch's inputs and outputs are still there after the run.
  const Results guarded =
      trial.run(backend, {.precision = precision, .reuse_buffers = false, .guard_bytes = kGuardBytes},
                [&](const Launch& launch, const Addresses& addresses) {
                  check_launch(launch, download(backend, launch.inputs, addresses.inputs),
                               download(backend, launch.outputs, addresses.outputs), rounding);
                });
  compare(trial.run(backend, {.precision = precision}), guarded, 0);
}

void check_gradients(const Case& subject) {
  constexpr double kStep = 1e-7;
  const std::unique_ptr<Backend> reference = make_reference_backend();
  Trial trial(subject, DType::kF64);
  const Results analytic = trial.run(*reference);
  const std::vector<double>& weights = trial.inputs().back().contents;

  Random random{1};
  size_t next = 1;
  for (auto& [value, contents] : std::span(trial.inputs()).first(trial.inputs().size() - 1)) {
    if (!is_float(value.dtype())) continue;
    const auto& [name, gradient] = analytic[next++];
    std::vector<double> direction(contents.size());
    for (double& component : direction) component = random.normal();

    const std::vector<double> centre = contents;
    const auto result_at = [&, &contents = contents](double step) {
      for (size_t i = 0; i < centre.size(); ++i) contents[i] = centre[i] + step * direction[i];
      return trial.run(*reference).front().second;
    };
    std::vector<double> change = result_at(kStep);
    std::ranges::transform(change, result_at(-kStep), change.begin(), std::minus{});
    contents = centre;

    const double measured = dot(change, weights) / (2 * kStep);
    const double derived = dot(gradient, direction);
    if (!(std::abs(measured - derived) <= 1e-5 * (1 + std::sqrt(dot(gradient, gradient))))) {
      fail(ErrorCode::kInternal, "{} gives a slope of {}, but finite differences give {}", name, derived, measured);
    }
  }
}

}  // namespace traind::conformance
