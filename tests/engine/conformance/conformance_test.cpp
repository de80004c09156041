#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <cmath>

#include "base/error.h"
#include "engine/backends/cpu/backend.h"
#include "engine/backends/reference/backend.h"
#include "engine/conformance/check.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/loss.h"

namespace traind::conformance {
namespace {

class Conformance : public testing::TestWithParam<Case> {};

TEST_P(Conformance, GradientMatchesFiniteDifferences) { check_gradients(GetParam()); }

TEST_P(Conformance, CpuMatchesReferenceOnEveryInstructionSet) {
  const int64_t supported = hwy::SupportedTargets();
  for (const int64_t target : {HWY_AVX3, HWY_AVX2, HWY_SSE4, HWY_NEON}) {
    if ((supported & target) == 0) continue;
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    EXPECT_NO_THROW(check_fp32(GetParam(), *make_cpu_backend(), *make_reference_backend()));
  }
  hwy::SetSupportedTargetsForTest(0);
}

std::string test_name(const testing::TestParamInfo<Case>& info) {
  std::string name = info.param.name;
  std::ranges::replace_if(name, [](char letter) { return std::isalnum(letter) == 0; }, '_');
  return name;
}

INSTANTIATE_TEST_SUITE_P(Ops, Conformance, testing::ValuesIn(all_cases()), test_name);

TEST(RandomGraphs, CpuGivesTheSameValuesWithFusionAndReuseOnAndOff) {
  const auto cpu = make_cpu_backend();
  for (uint64_t seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(seed);
    const Trial trial(random_graph(seed));
    const Results plain = trial.run(*cpu, {.fuse = false, .reuse_buffers = false, .guard_bytes = 256});
    const Results fused = trial.run(*cpu, {.reuse_buffers = false, .guard_bytes = 256});
    // Reuse changes no bit. Fusion changes the order of sums, and rounds a multiply-add once.
    EXPECT_NO_THROW(compare(trial.run(*cpu, {.fuse = false}), plain, 0));
    EXPECT_NO_THROW(compare(trial.run(*cpu), fused, 0));
    EXPECT_NO_THROW(compare(fused, plain, kFp32Tolerance));
  }
}

TEST(RandomGraphs, GradientsMatchFiniteDifferences) {
  for (uint64_t seed = 0; seed < 12; ++seed) EXPECT_NO_THROW(check_gradients(random_graph(seed))) << seed;
}

TEST(Cpu, KeepsADivergedLossNonFinite) {
  Trial trial({"loss", [](Builder& b) {
                 const Value logits = relu(b.input({3, 40}));
                 return cross_entropy(logits, b.integers({3}, 40));
               }});
  trial.inputs()[0].contents[5] = NAN;
  trial.inputs()[0].contents[79] = INFINITY;
  const std::vector<double> losses = trial.run(*make_cpu_backend()).front().second;
  EXPECT_FALSE(std::isfinite(losses[0]));
  EXPECT_FALSE(std::isfinite(losses[1]));
  EXPECT_TRUE(std::isfinite(losses[2]));
}

// The result and its gradient for one row with these contents, on the CPU.
std::pair<double, std::vector<double>> loss_at(const std::vector<double>& row,
                                               const std::function<Value(Value)>& loss) {
  Trial trial({"loss", [&](Builder& b) { return loss(b.input({1, std::ssize(row)})); }});
  trial.inputs().front().contents = row;
  trial.inputs().back().contents = {1};
  const Results results = trial.run(*make_cpu_backend());
  return {results[0].second[0], results[1].second};
}

// 1 in the first place of a row, and 0 in the others.
Value first_of(Value row) {
  return broadcast(equal(iota(row.graph(), row.shape().back()), constant_like(row, 0)), row.shape());
}

auto is_near(double loss, const std::vector<double>& gradient) {
  return testing::Pair(testing::DoubleNear(loss, 1e-6 * loss), testing::Pointwise(testing::DoubleNear(1e-6), gradient));
}

TEST(Losses, HaveTheRightGradientsAtZero) {
  const double ln2 = std::log(2);
  const auto bce = [](Value x) { return binary_cross_entropy(x, first_of(x)); };
  EXPECT_THAT(loss_at({0, 0}, bce), is_near(ln2, {-0.25, 0.25}));
  const double slope = (2 * ln2 + 1) / 16;
  const auto focal = [](Value x) { return binary_cross_entropy(x, first_of(x), 2); };
  EXPECT_THAT(loss_at({0, 0}, focal), is_near(ln2 / 4, {-slope, slope}));
  EXPECT_THAT(loss_at({1, -3}, [](Value x) { return mean_absolute_error(x, first_of(x)); }), is_near(1.5, {0, -0.5}));
  EXPECT_THAT(loss_at({1, 2}, [](Value x) { return huber_loss(x, first_of(x), 2); }), is_near(1, {0, 1}));
}

TEST(Losses, AreStableAtExtremeLogits) {
  for (const double gamma : {0.0, 0.5, 2.0}) {
    for (const double far : {150.0, 1e4, 1e30}) {
      SCOPED_TRACE(testing::Message() << "gamma " << gamma << ", logit " << far);
      const auto sigmoids = [&](Value x) { return binary_cross_entropy(x, first_of(x), gamma); };
      const auto softmax = [&](Value x) { return softmax_focal_loss(x, first_of(x), gamma); };
      EXPECT_THAT(loss_at({far, -far}, sigmoids), is_near(0, {0, 0}));
      EXPECT_THAT(loss_at({-far, far}, sigmoids), is_near(far, {-0.5, 0.5}));
      EXPECT_THAT(loss_at({far, -far}, softmax), is_near(0, {0, 0}));
      EXPECT_THAT(loss_at({-far, far}, softmax), is_near(2 * far, {-1, 1}));
    }
  }
  const auto bce = [](Value x) { return binary_cross_entropy(x, first_of(x)); };
  EXPECT_THAT(loss_at({20, -20}, bce), is_near(std::log1p(std::exp(-20.0)), {0, 0}));
}

// The checks must be able to fail.
TEST(Checks, CatchAWrongGradient) {
  static constexpr OpDef kWrong{
      .name = "wrong",
      .kind = OpKind::kElementwise,
      .infer = [](const Types& inputs, const std::any&) { return inputs; },
      .gradient = [](const Application&, const Values& dy) { return Values{dy[0] * 1.001}; },
  };
  const Case subject{"wrong", [](Builder& b) { return apply(kWrong, {b.input({9})}, Elementwise{ScalarOp::kCopy}); }};
  EXPECT_THROW(check_gradients(subject), Error);
}

}  // namespace
}  // namespace traind::conformance
