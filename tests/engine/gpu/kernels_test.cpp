#include <gmock/gmock.h>

#include <bit>
#include <cmath>

#include "engine/backends/gpu/fused/mapping.h"
#include "engine/conformance/trial.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/reduction.h"
#include "tests/engine/gpu/checks.h"

namespace traind::gpu {
namespace {

using conformance::Builder;
using conformance::Trial;
using testing::HasSubstr;

// By lanes. Between them, the two widths cover both orders of threads and of copies.
class Lanes : public testing::TestWithParam<int> {
 protected:
  // Kept, as its kernels are the same in many tests.
  static GpuBackend& backend() {
    static std::map<int, EmulatedGpu> devices;
    const bool is_wide = GetParam() == 64;
    const emulator::Options device{.lanes = GetParam(), .reversed = is_wide, .eager_copies = is_wide};
    return *devices.try_emplace(GetParam(), device).first->second.backend;
  }
};

INSTANTIATE_TEST_SUITE_P(Emulated, Lanes, testing::Values(32, 64), testing::PrintToStringParamName());

// A quick run takes the token cases once here, and in bf16 under the sanitizer.
std::vector<conformance::Case> cases_to_check(bool with_tokens = false) {
  if (with_tokens || is_slow_run()) return conformance::all_cases();
  std::vector<conformance::Case> cases = conformance::fused_cases();
  std::ranges::move(conformance::layer_cases(), std::back_inserter(cases));
  return cases;
}

TEST_P(Lanes, ConformInFp32) { check_cases(backend(), cases_to_check(GetParam() == 64), DType::kF32); }
TEST_P(Lanes, ConformInBf16) { check_cases(backend(), cases_to_check(), DType::kBF16); }
TEST_P(Lanes, ConformInFp16) { check_cases(backend(), cases_to_check(), DType::kF16); }

TEST_P(Lanes, RandomGraphsMatchTheReference) {
  std::vector<conformance::Case> cases(is_slow_run() ? 30 : 2);
  for (uint64_t seed = GetParam(); conformance::Case& subject : cases) subject = conformance::random_graph(seed++);
  check_cases(backend(), cases, DType::kF32);
}

TEST_P(Lanes, RandomLaunchesMatchTheReference) {
  check_launches(backend(), random_launches(GetParam() * 1000, is_slow_run() ? 600 : 60));
}

const DeviceInfo kH100{"H100", "sm_90", 32, 132, int64_t{80} << 30, true};

// Loads one view, and stores it or its reduction to `result`.
Launch one_load(const View& input, const Shape& result, Reduction reduction) {
  Launch launch{&kFused, FusedKernel{input.layout.shape, {{ScalarOp::kLoad}}, {{0, 0, reduction}}}, {input}};
  launch.outputs.assign(reduction == Reduction::kMoments ? 2 : 1, {1, DType::kF32, Layout::dense(result)});
  return launch;
}

TEST(Fused, TheRandomLaunchesReachEveryMapping) {
  std::set<std::pair<FusedMapping::Kind, bool>> kinds;
  std::set<int> widths;
  std::set<int> batches;
  for (const Program& program : random_launches(32'000, 60)) {
    const FusedMapping mapping(program.launches[0], emulator::make_platform()->devices()[0]);
    kinds.emplace(mapping.kind, mapping.parts > 1);
    widths.insert(mapping.width);
    batches.insert(mapping.batch);
  }
  EXPECT_EQ(kinds.size(), 5);
  EXPECT_THAT(widths, testing::ElementsAre(1, 2, 4, 8));
  EXPECT_THAT(batches, testing::IsSupersetOf({1, 2, 4}));
}

TEST(Fused, BatchStatisticsFillAnH100With16ByteLoads) {
  for (const Shape& shape : {Shape{256, 112, 112, 64}, Shape{256, 14, 14, 256}, Shape{256, 7, 7, 2048}}) {
    const Launch launch = one_load({0, DType::kBF16, Layout::dense(shape)}, {shape.back()}, Reduction::kMoments);
    const FusedMapping mapping(launch, kH100);
    EXPECT_EQ(mapping.kind, FusedMapping::kColumnReduction);
    EXPECT_EQ(mapping.accesses[0].pack, 8);
    EXPECT_GE(mapping.blocks(), 2 * kH100.multiprocessors);
    EXPECT_FALSE(mapping.needs_64_bits);
    EXPECT_LT(fused_recipe(launch, kH100).workspace_bytes, 1 << 20);
  }
}

TEST(Fused, ReachesPastFourGiB) {
  constexpr int64_t kFar = (int64_t{1} << 32) + 64;
  const EmulatedGpu gpu;
  GpuBackend& backend = *gpu.backend;
  const DeviceMemory input = backend.driver().allocate(kFar + 8);
  const DeviceMemory output = backend.allocate(8 * sizeof(float));
  backend.driver().fill(input.get(), 3, 8);
  backend.driver().fill(input.get() + kFar, 40, 8);

  const Launch launch = one_load({0, DType::kU8, {{2, 8}, {kFar, 1}}}, {8}, Reduction::kSum);
  EXPECT_THAT(fused_recipe(launch, kH100).dispatches[0].source, HasSubstr("Index = u64"));
  backend.compile(launch)->run({{input.get()}, {output.get()}});
  std::vector<float> sums(8);
  backend.download(output.get(), std::as_writable_bytes(std::span(sums)));
  EXPECT_THAT(sums, testing::Each(43));
}

TEST(Fused, ConstantsKeepEveryBit) {
  const std::vector<float> values{0.1F, -0.0F, 0x1p-149F, 0x1.fffffep127F, INFINITY, -INFINITY, NAN};
  const Trial trial({"constants", [&](Builder& b) {
                       Value result = constant(b.graph(), 0);
                       const Value position = iota(b.graph(), std::ssize(values));
                       for (int i = 0; const float value : values) {
                         result = select(equal(position, constant(b.graph(), i++)), constant(b.graph(), value), result);
                       }
                       return result;
                     }});
  const std::vector<double> results = trial.run(*EmulatedGpu().backend).front().second;
  for (size_t i = 0; i < values.size(); ++i) {
    EXPECT_EQ(std::bit_cast<uint32_t>(static_cast<float>(results[i])), std::bit_cast<uint32_t>(values[i])) << i;
  }
}

// E[x^2] - E[x]^2 would be off by more than the variance itself.
TEST(Fused, MomentsSurviveALargeMean) {
  const Trial trial({"variance", [](Builder& b) { return moments(b.input({8192, 4}, 9999, 10001), {4}).variance; }});
  EXPECT_THAT(trial.run(*EmulatedGpu().backend).front().second, testing::Each(testing::DoubleNear(1.0 / 3, 0.02)));
}

}  // namespace
}  // namespace traind::gpu
