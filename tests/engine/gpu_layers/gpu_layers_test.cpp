// What the conformance cases cannot show of the GPU's layer kernels.

#include <gmock/gmock.h>

#include <cstdlib>
#include <set>

#include "base/error.h"
#include "engine/backends/gpu/backend.h"
#include "engine/backends/gpu/target.h"
#include "engine/backends/reference/backend.h"
#include "engine/conformance/check.h"
#include "engine/ops/attention.h"
#include "engine/ops/convolution.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/matmul.h"
#include "engine/ops/pooling.h"
#include "tests/emulator/emulator.h"
#include "tests/engine/gpu_layers/random_convolution.h"

namespace traind::gpu {
namespace {

using conformance::Builder;
using conformance::Case;
using conformance::Trial;
using testing::HasSubstr;

const DeviceInfo kH100{"H100", "sm_90", 32, 132, int64_t{80} << 30, true};
constexpr std::string_view kNarrowIndex = "using Index = i32;";
constexpr std::string_view kWideIndex = "using Index = i64;";

View dense(const Shape& shape, DType dtype = DType::kBF16) { return {0, dtype, Layout::dense(shape)}; }

Launch matmul_launch(int64_t rows, int64_t depth, int64_t columns) {
  return {&kMatmul, {}, {dense({rows, depth}), dense({depth, columns})}, {dense({rows, columns})}};
}

std::vector<Launch> conv_launches(const Shape& input, int64_t out, int64_t kernel, int64_t stride, int64_t groups = 1) {
  const Convolution conv{Window::over(input, kernel, stride, kernel / 2, 1), input[0], input.back(), out, groups};
  const View x = dense(input);
  const View weight = dense(conv.weight_shape());
  const View y = dense(conv.output_shape());
  return {{&kConv, conv, {x, weight}, {y}},
          {&kConvInputGradient, conv, {y, weight}, {x}},
          {&kConvWeightGradient, conv, {x, y}, {weight}}};
}

// The line of a GEMM's source that defines its tile's rows, and the next, for its columns. Empty for other kernels.
std::string tile_of(const Launch& launch, const DeviceInfo& device) {
  const std::string source = recipe_for(launch, device).dispatches.front().source;
  const size_t start = source.find("int kTileRows");
  if (start == std::string::npos) return {};
  return source.substr(start, source.find(';', source.find("int kTileColumns")) - start);
}

// The emulator, with 64-bit indices in every layer kernel.
class WidePlatform final : public Platform, private Compiler {
 public:
  std::vector<DeviceInfo> devices() override { return emulator_->devices(); }
  std::unique_ptr<Driver> open(int index, const GpuFeatures& disabled) override {
    return emulator_->open(index, disabled);
  }
  const Compiler& compiler() override { return *this; }
  int64_t library_workspace_bytes(const Launch& /*launch*/, const DeviceInfo& /*device*/) const override { return 0; }

 private:
  std::string identity() const override { return "wide"; }

  std::string compile(const std::string& source, const DeviceInfo& device) const override {
    std::string wide = source;
    for (size_t at = 0; (at = wide.find(kNarrowIndex, at)) != std::string::npos;) {
      wide.replace(at, kNarrowIndex.size(), kWideIndex);
    }
    return emulator_->compiler().compile(wide, device);
  }

  std::unique_ptr<Platform> emulator_ = emulator::make_platform();
};

void expect_conformance(const std::vector<Case>& cases, Platform& platform, DType precision) {
  const auto backend = make_backend(platform, 0);
  const auto reference = make_reference_backend();
  std::vector<ProgramPlan> plans;
  plans.reserve(cases.size());
  for (const Case& subject : cases) plans.push_back(make_plan(Trial(subject).graph(), *backend, {precision}));
  backend->compile_ahead(plans);
  for (const Case& subject : cases) {
    SCOPED_TRACE(subject.name);
    if (precision == DType::kF32) {
      EXPECT_NO_THROW(check_fp32(subject, *backend, *reference));
    } else {
      EXPECT_NO_THROW(check_16_bits(subject, *backend, precision, reference::Rounding::kAtStores));
    }
  }
}

TEST(GpuLayers, ConformanceCasesReachEveryTile) {
  std::set<std::string> in_use;
  for (int64_t rows = 16; rows <= 16384; rows *= 2) {
    for (int64_t columns = 16; columns <= 16384; columns *= 2) {
      in_use.insert(tile_of(matmul_launch(rows, 512, columns), kH100));
    }
  }

  const DeviceInfo emulated = emulator::make_platform()->devices().front();
  std::set<std::string> reached;
  for (const Case& subject : conformance::layer_cases()) {
    const ProgramPlan plan = make_plan(Trial(subject).graph(), *make_target(emulated), {DType::kBF16});
    for (const Launch& launch : plan.program.launches) reached.insert(tile_of(launch, emulated));
  }
  EXPECT_GT(in_use.size(), 1);
  EXPECT_THAT(reached, testing::IsSupersetOf(in_use));
}

TEST(GpuLayers, WideIndicesGiveTheSameResults) {
  const std::set<std::string> names{"matmul, deep", "conv 3D, strided", "conv, depthwise, wide", "max pool",
                                    "attention, packed"};
  std::vector<Case> cases = conformance::layer_cases();
  std::erase_if(cases, [&](const Case& subject) { return !names.contains(subject.name); });
  ASSERT_EQ(cases.size(), names.size());
  WidePlatform platform;
  expect_conformance(cases, platform, DType::kBF16);
}

TEST(GpuLayers, IndicesAreWideOnlyWhenATensorReachesFar) {
  const auto source_of = [](const Launch& launch) { return layer_recipe(launch, kH100).dispatches.front().source; };
  for (const Launch& launch : conv_launches({2, 128, 128, 128, 96}, 32, 3, 1)) {
    EXPECT_THAT(source_of(launch), HasSubstr(kNarrowIndex));
  }
  for (const Launch& launch : conv_launches({16, 128, 128, 128, 96}, 32, 3, 1)) {
    EXPECT_THAT(source_of(launch), HasSubstr(kWideIndex));
  }
  Launch of_a_slice = matmul_launch(3, 8, 8);
  of_a_slice.inputs[0].layout.strides[0] = int64_t{1} << 30;
  EXPECT_THAT(source_of(of_a_slice), HasSubstr(kWideIndex));
}

TEST(GpuLayers, LargeLayersFitTheGridAndASmallWorkspace) {
  const std::vector<std::vector<Launch>> layers{
      conv_launches({256, 224, 224, 3}, 64, 7, 2),
      conv_launches({256, 56, 56, 64}, 256, 1, 1),
      conv_launches({256, 7, 7, 512}, 512, 3, 1),
      conv_launches({256, 112, 112, 96}, 96, 3, 2, 96),
      conv_launches({2, 128, 128, 128, 64}, 32, 3, 1),
      conv_launches({2, 128, 128, 128, 96}, 96, 7, 1, 96),
      {matmul_launch(128 * 197, 768, 3072), matmul_launch(768, 128 * 197, 768), matmul_launch(1, 1 << 24, 1)},
  };
  for (const std::vector<Launch>& launches : layers) {
    for (const Launch& launch : launches) {
      const Recipe recipe = layer_recipe(launch, kH100);
      EXPECT_LE(recipe.workspace_bytes, 32 << 20);
      EXPECT_GE(recipe.dispatches.front().grid.blocks[0], kH100.multiprocessors);
      for (const Dispatch& dispatch : recipe.dispatches) {
        EXPECT_LE(std::max(dispatch.grid.blocks[1], dispatch.grid.blocks[2]), 65535);
        EXPECT_EQ(dispatch.grid.threads % 64, 0);
      }
    }
  }
}

TEST(GpuLayers, RefusesWhatNoKernelCanRun) {
  const View head = dense({1, 4, 1, 520});
  const Launch attention{
      &kAttention, AttentionAttributes{1.0}, {head, head, head}, {head, dense({1, 1, 4}, DType::kF32)}};
  EXPECT_THAT([&] { layer_recipe(attention, kH100); },
              testing::ThrowsMessage<Error>(HasSubstr("at most 512 channels, not 520")));
  EXPECT_THAT([&] { layer_recipe(matmul_launch(1 << 20, 8, 1 << 20), kH100); },
              testing::ThrowsMessage<Error>(HasSubstr("use a smaller batch")));
}

TEST(GpuLayers, ANanWinsItsPoolingWindow) {
  const Trial trial({"", [](Builder& b) { return max_pool(sqrt(b.input({1, 6, 6, 4}, -1, 5)), {.kernel = 2}); }});
  const auto nans_on = [&](Backend& backend) {
    const conformance::Results results = trial.run(backend);
    std::vector<bool> nans;
    for (const double value : results.front().second) nans.push_back(std::isnan(value));
    return nans;
  };
  const auto platform = emulator::make_platform();
  const std::vector<bool> expected = nans_on(*make_reference_backend());
  ASSERT_THAT(expected, testing::IsSupersetOf({true, false}));
  EXPECT_EQ(nans_on(*make_backend(*platform, 0)), expected);
}

TEST(GpuLayers, RandomConvolutions) {
  if (std::getenv("TRAIND_SLOW") == nullptr) GTEST_SKIP() << "set TRAIND_SLOW=1 to run it";
  for (uint64_t seed = 0; const DType precision : {DType::kF32, DType::kF16}) {
    std::vector<Case> cases(30);
    std::ranges::generate(cases, [&] { return conformance::random_convolution(seed++); });
    const auto platform = emulator::make_platform({.multiprocessors = precision == DType::kF32 ? 132 : 1});
    expect_conformance(cases, *platform, precision);
  }
}

}  // namespace
}  // namespace traind::gpu
