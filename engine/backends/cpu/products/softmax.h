#pragma once

// Attention's work on one query's scores. Rows are padded to whole vectors, and the padding is overwritten.

#include <cstdint>

namespace traind::cpu {

struct SoftmaxOps {
  // Turns scores into scale * scores + bias, or into minus infinity where the bias masks them. It has no padding.
  void (*add_bias)(float* scores, int64_t count, float scale, const float* bias, int64_t stride);

  // Turns scores into softmax(scale * scores), and returns the logarithm of the sum that it divided by. If all
  // scores are minus infinity, both are 0.
  float (*forward)(float* scores, int64_t count, float scale);

  // Turns scores into the forward pass's probabilities, and the probabilities' gradients into the scores' gradients.
  // `expected` is the sum of the probabilities times their gradients. The results are multiplied by `factor`.
  void (*backward)(float* scores, float* gradients, int64_t count, float scale, float log_sum, float expected,
                   float factor);

  // Applies a query's dropout to its probabilities, or to their gradients.
  void (*drop)(float* values, int64_t count, float seed, float rate);

  // The dot product of two arrays, which need no padding.
  float (*dot)(const float* a, const float* b, int64_t count);
};

// Returns the functions for this processor's best instruction set.
SoftmaxOps softmax_ops();

}  // namespace traind::cpu
