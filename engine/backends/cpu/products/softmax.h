#pragma once

// Attention's work on one query's scores. Rows are padded to whole vectors, and the padding is overwritten.

#include <cstdint>

namespace traind::cpu {

struct SoftmaxOps {
  // Turns scores into softmax(scale * scores), and returns the logarithm of the sum that it divided by.
  float (*forward)(float* scores, int64_t count, float scale);

  // Turns scores into the forward pass's probabilities, and the probabilities' gradients into the scores' gradients.
  // `expected` is the sum of the probabilities times their gradients.
  void (*backward)(float* scores, float* gradients, int64_t count, float scale, float log_sum, float expected);

  // The dot product of two arrays, which need no padding.
  float (*dot)(const float* a, const float* b, int64_t count);
};

// Returns the functions for this processor's best instruction set.
SoftmaxOps softmax_ops();

}  // namespace traind::cpu
