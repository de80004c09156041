#include <fmt/core.h>
#include <gtest/gtest.h>

#include <cmath>

#include "engine/backends/cpu/backend.h"
#include "engine/backends/reference/backend.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/normalization.h"
#include "engine/ops/pooling.h"
#include "engine/ops/reduction.h"
#include "engine/ops/view.h"
#include "tests/engine/cpu/checks.h"

namespace traind::cpu {
namespace {

using conformance::Builder;
using conformance::Results;
using conformance::Trial;

template <typename T>
T pick(Random& random, std::initializer_list<T> options) {
  return options.begin()[random.below(std::ssize(options))];
}

// N,pixels,C, with channel counts on both sides of each limit of the tiling.
Shape random_shape(Random& random) {
  const int64_t channels = pick<int64_t>(random, {3, 7, 16, 24, 33, 40, 96, 144, 255, 384, 672, 1025, 2112});
  const int64_t batch = 1 + random.below(3);
  return {batch, 5 + static_cast<int64_t>(random.below(pick<int64_t>(random, {4000, 60'000}) / batch / channels + 1)),
          channels};
}

// Dense, or some channels of a wider tensor.
Value activations(Builder& b, const Shape& shape, int64_t other_channels) {
  Shape whole = shape;
  whole.back() += other_channels;
  return slice(b.input(whole), 2, other_channels / 2, shape.back());
}

TEST(Fused, NormsMatchTheReferenceOnRandomShapes) {
  Random random{1};
  for (int round = 0; round < 28; ++round) {
    const Shape shape = random_shape(random);
    const Shape channels{shape.back()};
    const Shape statistics = pick<Shape>(random, {channels, {shape[0], 1, shape[2]}, per_row(shape), {shape[0], 1, 1}});
    const int64_t others = pick<int64_t>(random, {0, 0, 5, 32});
    const auto activation = pick(random, {silu, gelu, sigmoid});
    expect_matches_reference(
        {fmt::format("{} to {}, {} more", to_string(shape), to_string(statistics), others), [=](Builder& b) {
           const Value x = activations(b, shape, others);
           const Value scale = b.positive(channels);
           return activation(normalize(x, moments(x, statistics), scale, b.input(channels), 0.1));
         }});
  }
}

TEST(Fused, GatesAndConcatsMatchTheReferenceOnRandomShapes) {
  Random random{2};
  for (int round = 0; round < 16; ++round) {
    const Shape shape = random_shape(random);
    const Shape pooled = pick<Shape>(random, {{shape[0], 1, shape[2]}, per_row(shape), {shape[1], shape[2]}});
    expect_matches_reference({fmt::format("{} to {}", to_string(shape), to_string(pooled)), [=](Builder& b) {
                                const Value x = b.input(shape);
                                const Value gated = relu(x) * sigmoid(mean(x, pooled));
                                const Value pixels = cast(b.integers(shape, 256, DType::kU8), b.dtype()) / 255;
                                return concat({gated + pixels, x - max(x, pooled)}, 2);
                              }});
  }
}

// Several tasks on each thread, and outputs that go past the caches.
TEST(Fused, LargeTensorsMatchTheReference) {
  const Trial trial({"large", [](Builder& b) {
                       const Value x = b.input({1, 210, 209, 48});
                       return average_pool(x * b.input({48}), {.kernel = 2});
                     }});
  const Results expected = trial.run(*make_reference_backend());
  on_each_instruction_set([&] {
    EXPECT_NO_THROW(conformance::compare(trial.run(*make_cpu_backend(), {.reuse_buffers = false, .guard_bytes = 256}),
                                         expected, conformance::kFp32Tolerance));
  });
}

// E[x^2] - E[x]^2 would keep no digit of these variances.
TEST(Fused, KeepsTheVarianceOfValuesFarFromZero) {
  for (const Shape& result : {Shape{24}, Shape{}, Shape{3001, 1}}) {
    const Trial trial(
        {"variance", [&](Builder& b) { return moments(b.input({3001, 24}, 999, 1001), result).variance; }});
    const Results expected{trial.run(*make_reference_backend()).front()};
    on_each_instruction_set(
        [&] { EXPECT_NO_THROW(conformance::compare(trial.run(*make_cpu_backend()), expected, 1e-4)); });
  }
}

// Each value by itself, where the other tests go by a tensor's largest.
TEST(Fused, ActivationsAreAccurateOverTheirWholeRange) {
  for (const auto activation : {sigmoid, silu, gelu}) {
    Trial trial({"activation", [&](Builder& b) { return activation(b.input({4099}, -12, 12)); }});
    std::vector<double>& x = trial.inputs()[0].contents;
    std::ranges::copy(std::array{0.0, 1e-20, 20.0, -20.0, 87.5, -87.5, 89.0, -89.0, 1e4, -1e4, 1e30, -1e30}, x.begin());
    const Results expected = trial.run(*make_reference_backend());
    on_each_instruction_set([&] {
      const Results actual = trial.run(*make_cpu_backend());
      for (size_t i = 0; i < x.size(); ++i) {
        const double value = expected[0].second[i];
        ASSERT_NEAR(actual[0].second[i], value, 4e-7 * std::max(1.0, std::abs(value))) << x[i];
        ASSERT_NEAR(actual[1].second[i], expected[1].second[i], 2e-6) << x[i];
      }
    });
  }
}

TEST(Fused, ActivationsKeepANaN) {
  for (const auto activation : {relu, silu, gelu}) {
    Trial trial({"activation", [&](Builder& b) { return activation(b.input({131})); }});
    trial.inputs()[0].contents[3] = trial.inputs()[0].contents[130] = NAN;
    on_each_instruction_set([&] {
      const std::vector<double> y = trial.run(*make_cpu_backend()).front().second;
      EXPECT_TRUE(std::isnan(y[3]) && std::isnan(y[130]));
      EXPECT_EQ(std::ranges::count_if(y, [](double value) { return std::isnan(value); }), 2);
    });
  }
}

}  // namespace
}  // namespace traind::cpu
