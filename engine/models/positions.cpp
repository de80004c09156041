#include "engine/models/positions.h"

#include <fmt/format.h>

#include <cmath>
#include <numeric>

#include "engine/ops/matmul.h"
#include "engine/ops/view.h"

namespace traind {
namespace {

// Keys' kernel.
double cubic(double distance, double a) {
  const double x = std::abs(distance);
  if (x < 1) return ((a + 2) * x - (a + 3)) * x * x + 1;
  return x < 2 ? a * (((x - 5) * x + 8) * x - 4) : 0;
}

// The share of each input in one output.
std::vector<double> shares(int64_t output, int64_t inputs, int64_t outputs, bool antialias) {
  const double scale = static_cast<double>(inputs) / outputs;
  const double centre = (output + 0.5) * scale;
  std::vector<double> weights(inputs);
  if (!antialias) {  // Four taps, for which the edges are repeated.
    const auto first = static_cast<int64_t>(std::floor(centre - 0.5)) - 1;
    for (int64_t tap = first; tap < first + 4; ++tap) {
      weights[std::clamp<int64_t>(tap, 0, inputs - 1)] += cubic(tap + 0.5 - centre, -0.75);
    }
    return weights;
  }
  // The kernel widens when it shrinks, and what lies outside is left out.
  for (int64_t input = 0; input < inputs; ++input) {
    weights[input] = cubic((input + 0.5 - centre) / std::max(scale, 1.0), -0.5);
  }
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  for (double& weight : weights) weight /= total;
  return weights;
}

// [inputs, others, width] to [others, outputs, width], so that doing it twice resamples both axes of a grid.
Value resample_first_axis(Network& network, std::string_view axis, Value x, int64_t outputs, bool antialias) {
  const Shape shape = x.shape();
  const int64_t inputs = shape[0];
  const auto contents = [=] {
    std::vector<float> rows;
    for (int64_t output = 0; output < outputs; ++output) {
      for (const double share : shares(output, inputs, outputs, antialias)) rows.push_back(static_cast<float>(share));
    }
    return rows;
  };
  // No module's tensor has a colon and a space in its name.
  const Value matrix =
      network.state.declare(network.graph, {.name = fmt::format("bicubic: {} {} to {}", inputs, axis, outputs),
                                            .shape = {outputs, inputs},
                                            .role = StateRole::kConstant,
                                            .contents = contents});
  const Value resampled = matmul(matrix, reshape(x, {inputs, shape[1] * shape[2]}));
  return permute(reshape(resampled, {outputs, shape[1], shape[2]}), {1, 0, 2});
}

}  // namespace

Value resample_positions(const Scope& scope, Value embeddings, const Shape& from, const Shape& to, bool antialias) {
  if (from == to) return embeddings;
  const int64_t width = embeddings.shape().back();
  Value grid = reshape(slice(embeddings, 1, 1, from.count()), {from[0], from[1], width});
  grid = resample_first_axis(scope.network(), "rows", grid, to[0], antialias);
  grid = resample_first_axis(scope.network(), "columns", grid, to[1], antialias);
  return concat({slice(embeddings, 1, 0, 1), reshape(grid, {1, to.count(), width})}, 1);
}

std::vector<float> resample_positions(std::span<const float> embeddings, const Shape& from, const Shape& to,
                                      bool antialias) {
  const int64_t width = std::ssize(embeddings) / (1 + from.count());
  std::vector<float> result((1 + to.count()) * width);
  std::ranges::copy(embeddings.first(width), result.begin());
  for (int64_t cell = 0; cell < to.count(); ++cell) {
    const std::vector<double> down = shares(cell / to[1], from[0], to[0], antialias);
    const std::vector<double> across = shares(cell % to[1], from[1], to[1], antialias);
    for (int64_t source = 0; source < from.count(); ++source) {
      const double share = down[source / from[1]] * across[source % from[1]];
      for (int64_t channel = 0; channel < width && share != 0; ++channel) {
        result[(1 + cell) * width + channel] += share * embeddings[(1 + source) * width + channel];
      }
    }
  }
  return result;
}

}  // namespace traind
