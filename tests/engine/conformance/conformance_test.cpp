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
