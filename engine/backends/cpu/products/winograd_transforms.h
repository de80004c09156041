#pragma once

// Winograd's minimal filtering along one axis: y = result * (filter * w ⊙ data * x). The gradient of the weights reads
// the same identity backwards: dw = filter^T * (result^T * dy ⊙ data * x).

#include <array>
#include <cstdint>
#include <span>

namespace traind::cpu {

constexpr int kMostPoints = 6;

struct Coefficients {
  int outputs;
  int inputs;
  std::array<std::array<float, kMostPoints>, kMostPoints> at;  // By output, then input.
};

// The places of a transform's inputs or outputs, and how far they move for each repeat.
struct Lines {
  float* first;
  int64_t stride;
  int64_t step = 0;
};

struct Transform {
  Coefficients coefficients;

  // Transforms runs of `count` floats, a whole number of vectors. It may work in place.
  void (*apply)(Lines from, Lines to, int64_t count, int64_t repeats);
};

struct Algorithm {
  Transform data;
  Transform filter;
  Transform result;
  Transform filter_transposed;
  Transform result_transposed;

  int outputs() const { return result.coefficients.outputs; }
  int points() const { return data.coefficients.outputs; }
};

// A weighted term of a sum of rows of pixels.
struct Summand {
  float weight;
  const float* pixels;
  int64_t stride;
};

struct WinogradOps {
  // Returns the algorithm for a tile of 1, 2 or 4 outputs of three taps, or for one tap.
  const Algorithm& (*algorithm)(int outputs, int64_t taps);

  // Stores the sum of at most four terms, one of which may be `to` itself. It touches no other channels.
  void (*combine)(std::span<const Summand> terms, int64_t pixels, int64_t channels, float* to, int64_t to_stride);
};

// Returns the functions for this processor's best instruction set.
WinogradOps winograd_ops();

}  // namespace traind::cpu
