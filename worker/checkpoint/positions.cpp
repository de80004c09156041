#include "worker/checkpoint/positions.h"

#include <cmath>
#include <numeric>

namespace traind {
namespace {

// Keys' kernel with a = -0.5, which PyTorch uses when it antialiases.
double cubic(double distance) {
  const double x = std::abs(distance);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? -0.5 * (((x - 5) * x + 8) * x - 4) : 0;
}

// The share of each input in one output. The kernel widens when it shrinks, and what lies outside is left out.
std::vector<double> shares(int64_t output, int64_t inputs, int64_t outputs) {
  const double scale = static_cast<double>(inputs) / outputs;
  std::vector<double> weights(inputs);
  for (int64_t input = 0; input < inputs; ++input) {
    weights[input] = cubic((input + 0.5 - (output + 0.5) * scale) / std::max(scale, 1.0));
  }
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  for (double& weight : weights) weight /= total;
  return weights;
}

}  // namespace

std::vector<float> resample_positions(std::span<const float> embeddings, int64_t width, const Shape& from,
                                      const Shape& to) {
  std::vector<float> result((1 + to.count()) * width);
  std::ranges::copy(embeddings.first(width), result.begin());
  for (int64_t cell = 0; cell < to.count(); ++cell) {
    const std::vector<double> down = shares(cell / to[1], from[0], to[0]);
    const std::vector<double> across = shares(cell % to[1], from[1], to[1]);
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
