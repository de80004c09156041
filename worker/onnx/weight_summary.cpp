#include "worker/onnx/weight_summary.h"

#include <cmath>
#include <numeric>

namespace traind::onnx {
namespace {

constexpr int64_t kFewestElements = 256;

}  // namespace

// Initialisers draw from a uniform or a normal distribution, whose kurtosis is at most 3. Long training leaves heavier
// tails. The margin is four standard errors of a normal sample's kurtosis.
void measure(std::span<const float> values, WeightSummary& summary) {
  const auto count = static_cast<double>(values.size());
  const double mean = std::reduce(values.begin(), values.end(), 0.0) / count;
  double second = 0;
  double fourth = 0;
  for (const float value : values) {
    const double square = (value - mean) * (value - mean);
    second += square / count;
    fourth += square * square / count;
  }
  summary.rms = std::sqrt(second + mean * mean);
  summary.looks_trained = fourth > (3 + 4 * std::sqrt(24 / count)) * second * second;
}

std::vector<WeightSummary> summarise_weights(const Module& module) {
  std::vector<WeightSummary> summaries;
  for (const auto& [name, weight] : module.weights) {
    if (weight.role != StateRole::kParameter || without_leading_ones(weight.shape).rank() < 2 ||
        weight.shape.count() < kFewestElements) {
      continue;
    }
    summaries.push_back({.name = name, .is_frozen = module.frozen.contains(name)});
    measure(weight.contents(), summaries.back());
  }
  return summaries;
}

}  // namespace traind::onnx
