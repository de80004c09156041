// The bounds must admit what a sound GPU does, and refuse what a faulty one does. Both are imitated here.

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "base/error.h"
#include "engine/conformance/launch_check.h"
#include "engine/ops/attention.h"
#include "engine/ops/matmul.h"
#include "engine/tensor/elements.h"
#include "engine/tensor/random.h"

namespace traind::conformance {
namespace {

using reference::Array;
using reference::Arrays;
using reference::Rounding;

// Cuts `value` to a multiple of the last of `bits` places, counted from the leading one of `beside`.
double truncated(double value, int bits, double beside) {
  if (beside == 0) return 0;
  const double unit = std::ldexp(1, std::ilogb(beside) + 1 - bits);
  return std::trunc(value / unit) * unit;
}

// As NVIDIA's first tensor cores add: four products and the total at once, all truncated to the largest's 24 bits.
double tensor_core_sum(const Array& terms) {
  double total = 0;
  for (size_t first = 0; first < terms.size(); first += 4) {
    const std::span block = std::span(terms).subspan(first, 4);
    double largest = std::abs(total);
    for (const double term : block) largest = std::max(largest, std::abs(term));
    total = truncated(total, 24, largest);
    for (const double term : block) total += truncated(term, 24, largest);
    total = truncated(total, 24, total);
  }
  return total;
}

class ErrorBounds : public testing::TestWithParam<DType> {
 protected:
  static constexpr int64_t kSide = 24;
  static constexpr int64_t kDepth = 2048;

  static View dense(const Shape& shape, DType dtype = GetParam()) { return {0, dtype, Layout::dense(shape)}; }

  static double rounded(double value) {
    std::array<std::byte, 2> bytes{};
    store_element(GetParam(), value, bytes.data());
    return load_element(GetParam(), bytes.data());
  }

  static Arrays all_rounded(Arrays arrays) {
    for (Array& array : arrays) std::ranges::transform(array, array.begin(), rounded);
    return arrays;
  }

  Array uniform(int64_t count, double limit) {
    Array values(count);
    for (double& value : values) value = rounded(random_.uniform(-limit, limit));
    return values;
  }

  // Checks a matmul whose first row is far smaller than the rest. sum(row, terms) gives each stored result.
  void check_matmul(const std::function<double(int64_t, const Array&)>& sum, Rounding rounding) {
    const Launch launch{&kMatmul, {}, {dense({kSide, kDepth}), dense({kDepth, kSide})}, {dense({kSide, kSide})}};
    Arrays inputs{uniform(kSide * kDepth, 1), uniform(kDepth * kSide, 1)};
    std::ranges::copy(uniform(kDepth, 0x1p-10), inputs[0].begin());
    Array results;
    Array terms(kDepth);
    for (int64_t i = 0; i < kSide * kSide; ++i) {
      for (int64_t k = 0; k < kDepth; ++k)
        terms[k] = inputs[0][i / kSide * kDepth + k] * inputs[1][k * kSide + i % kSide];
      results.push_back(sum(i / kSide, terms));
    }
    check_launch(launch, inputs, {results}, rounding);
  }

  // Checks one head of attention or its gradient, in which all operands of products are rounded, as on tensor cores.
  // Only the first `keys_used` keys count.
  void check_attention(bool is_gradient, int64_t keys_used, Rounding rounding) {
    constexpr double kScale = 0.2;
    const View head = dense({1, kSide, 1, kSide});
    const View per_query = dense({1, 1, kSide}, DType::kF32);
    const Launch forward{&kAttention, AttentionAttributes{kScale}, {head, head, head}, {head, per_query}};
    const Launch backward{&kAttentionGradient,
                          AttentionAttributes{kScale},
                          {head, head, head, head, per_query, head},
                          {head, head, head}};
    const Array q = uniform(kSide * kSide, 2);
    const Array k = uniform(kSide * kSide, 2);
    const Array v = uniform(kSide * kSide, 1);
    const Array dy = uniform(kSide * kSide, 1);
    const Arrays exact = reference::compute(forward, {q, k, v});
    const Array y = all_rounded(exact)[0];
    const Array& log_sums = exact[1];

    const auto dot = [](const Array& a, int64_t i, const Array& b, int64_t j) {
      return std::inner_product(&a[i * kSide], &a[i * kSide] + kSide, &b[j * kSide], 0.0);
    };
    const auto add = [](Array& to, int64_t i, double factor, const Array& from, int64_t j) {
      for (int64_t e = 0; e < kSide; ++e) to[i * kSide + e] += factor * from[j * kSide + e];
    };
    Array attended(kSide * kSide);
    Arrays gradients(3, attended);
    for (int64_t i = 0; i < kSide; ++i) {
      for (int64_t j = 0; j < keys_used; ++j) {
        const double probability = rounded(std::exp(kScale * dot(q, i, k, j) - log_sums[i]));
        const double d_score = rounded(kScale * probability * (dot(dy, i, v, j) - dot(dy, i, y, i)));
        add(attended, i, probability, v, j);
        add(gradients[0], i, d_score, k, j);
        add(gradients[1], j, d_score, q, i);
        add(gradients[2], j, probability, dy, i);
      }
    }
    if (is_gradient) {
      check_launch(backward, {q, k, v, y, log_sums, dy}, all_rounded(gradients), rounding);
    } else {
      check_launch(forward, {q, k, v}, {all_rounded({attended})[0], log_sums}, rounding);
    }
  }

 private:
  Random random_{11};
};

TEST_P(ErrorBounds, AdmitTheTruncatedSumsOfTensorCores) {
  const auto sum = [](int64_t, const Array& terms) { return rounded(tensor_core_sum(terms)); };
  EXPECT_NO_THROW(check_matmul(sum, Rounding::kAtStores));
}

TEST_P(ErrorBounds, RefuseAWrongElementBesideMuchLargerOnes) {
  const auto sum = [](int64_t row, const Array& terms) {
    return rounded(tensor_core_sum(terms) * (row == 0 ? 1.02 : 1));
  };
  EXPECT_THROW(check_matmul(sum, Rounding::kAlsoInside), Error);
}

TEST_P(ErrorBounds, RefusePartialSumsIn16Bits) {
  const auto sum = [](int64_t, const Array& terms) {
    double total = 0;
    for (auto part = terms.begin(); part != terms.end(); part += 64)
      total = rounded(std::accumulate(part, part + 64, total));
    return total;
  };
  EXPECT_THROW(check_matmul(sum, Rounding::kAlsoInside), Error);
}

TEST_P(ErrorBounds, RefuseAStoreThatTruncates) {
  const auto sum = [](int64_t, const Array& terms) {
    const double total = tensor_core_sum(terms);
    return truncated(total, GetParam() == DType::kBF16 ? 8 : 11, total);
  };
  EXPECT_THROW(check_matmul(sum, Rounding::kAtStores), Error);
}

TEST_P(ErrorBounds, AdmitRoundedProbabilitiesButNoMissingKey) {
  for (const bool is_gradient : {false, true}) {
    EXPECT_NO_THROW(check_attention(is_gradient, kSide, Rounding::kAlsoInside));
    EXPECT_THROW(check_attention(is_gradient, kSide - 1, Rounding::kAlsoInside), Error);
  }
}

INSTANTIATE_TEST_SUITE_P(Types, ErrorBounds, testing::Values(DType::kBF16, DType::kF16),
                         [](const auto& info) { return std::string(to_string(info.param)); });

}  // namespace
}  // namespace traind::conformance
