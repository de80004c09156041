#pragma once

// Toom-Cook's matrices for three taps, derived from the points at which the polynomials are evaluated.

#include "engine/backends/cpu/products/winograd_transforms.h"

namespace traind::cpu {

struct Matrices {
  Coefficients data;
  Coefficients filter;
  Coefficients result;
};

constexpr Coefficients transposed(const Coefficients& matrix) {
  Coefficients result{matrix.inputs, matrix.outputs, {}};
  for (int i = 0; i < kMostPoints * kMostPoints; ++i) {
    result.at[i / kMostPoints][i % kMostPoints] = matrix.at[i % kMostPoints][i / kMostPoints];
  }
  return result;
}

// The last point, which is not listed, is infinity.
template <int Finite>
constexpr Matrices toom_cook(const double (&points)[Finite]) {
  constexpr int kTaps = 3;
  constexpr int kOutputs = Finite + 2 - kTaps;
  Matrices matrices{{Finite + 1, Finite + 1, {}}, {Finite + 1, kTaps, {}}, {kOutputs, Finite + 1, {}}};
  for (int i = 0; i <= Finite; ++i) {
    // The polynomial whose roots are the other points, and its value at this one.
    std::array<double, Finite + 1> polynomial{1};
    double value = 1;
    for (int other = 0; other < Finite; ++other) {
      if (other == i) continue;
      for (int k = Finite; k >= 0; --k) polynomial[k] = (k > 0 ? polynomial[k - 1] : 0) - points[other] * polynomial[k];
      if (i < Finite) value *= points[i] - points[other];
    }
    for (int k = 0; k <= Finite; ++k) matrices.data.at[i][k] = static_cast<float>(polynomial[k]);
    double power = 1;
    for (int k = 0; i < Finite && k < Finite; power *= points[i], ++k) {
      if (k < kTaps) matrices.filter.at[i][k] = static_cast<float>(power / value);
      if (k < kOutputs) matrices.result.at[k][i] = static_cast<float>(power);
    }
  }
  matrices.filter.at[Finite][kTaps - 1] = 1;
  matrices.result.at[kOutputs - 1][Finite] = 1;
  return matrices;
}

// These points magnify rounding errors 2.2 times along each axis, where the usual 1 and 2 do 3.3 times, and they keep
// the matrices of the data and the result exact in fp32.
inline constexpr Matrices kFourOutputs = toom_cook({0, 0.625, -0.625, 1.5, -1.5});
inline constexpr Matrices kTwoOutputs = toom_cook({0, 1, -1});

// Direct convolution, written as the same three matrices.
inline constexpr Coefficients kThreeAsTheyAre{3, 3, {{{1}, {0, 1}, {0, 0, 1}}}};
inline constexpr Matrices kOneOutput{kThreeAsTheyAre, kThreeAsTheyAre, {1, 3, {{{1, 1, 1}}}}};
inline constexpr Matrices kOneTap{{1, 1, {{{1}}}}, {1, 1, {{{1}}}}, {1, 1, {{{1}}}}};

}  // namespace traind::cpu
