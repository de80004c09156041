// The product kernel on each vendor's matrix instructions, and how the tuner treats it.

#include <gmock/gmock.h>

#include <set>

#include "base/environment.h"
#include "engine/backends/gpu/backend.h"
#include "engine/backends/gpu/layers/mma.h"
#include "engine/backends/gpu/target.h"
#include "engine/conformance/check.h"
#include "engine/ops/matmul.h"
#include "tests/emulator/emulator.h"
#include "tests/engine/gpu_layers/random_convolution.h"

namespace traind::gpu {
namespace {

using conformance::Builder;
using conformance::Case;
using conformance::Trial;
using testing::_;
using testing::Contains;
using testing::Each;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Pair;

bool is_slow_run() { return environment_variable("TRAIND_SLOW") == "1"; }

struct MatrixGpu {
  explicit MatrixGpu(const emulator::Options& device, BackendOptions options = {.prefers_matrix = true})
      : platform(emulator::make_platform(device)) {
    options.warn = [this](const std::string& line) { warnings.push_back(line); };
    backend = make_backend(*platform, 0, std::move(options));
  }

  void expect_conformance(const std::vector<Case>& cases, DType precision) const {
    std::vector<ProgramPlan> plans;
    plans.reserve(cases.size());
    for (const Case& subject : cases) plans.push_back(make_plan(Trial(subject).graph(), *backend, {precision}));
    backend->compile_ahead(plans);
    for (const Case& subject : cases) {
      SCOPED_TRACE(subject.name);
      EXPECT_NO_THROW(check_16_bits(subject, *backend, precision, reference::Rounding::kAtStores));
    }
  }

  std::vector<std::string> warnings;
  std::unique_ptr<Platform> platform;
  std::unique_ptr<GpuBackend> backend;
};

std::vector<Case> product_cases() {
  std::vector<Case> cases = conformance::layer_cases();
  std::erase_if(cases, [](const Case& subject) {
    return (!subject.name.starts_with("matmul") && !subject.name.starts_with("conv")) ||
           subject.name.find("depthwise") != std::string::npos;
  });
  return cases;
}

// Between them, the families cover both orders of threads.
class Families : public testing::TestWithParam<std::string> {
 protected:
  static emulator::Options device(int multiprocessors = 2) {
    const bool is_cdna = GetParam() == "gfx942";
    return {.lanes = is_cdna ? 64 : 32,
            .multiprocessors = multiprocessors,
            .reversed = is_cdna,
            .architecture = GetParam()};
  }

  static void expect_conformance(const emulator::Options& device, const std::vector<Case>& cases, DType precision) {
    const MatrixGpu gpu(device);
    gpu.expect_conformance(cases, precision);
    EXPECT_THAT(gpu.warnings, IsEmpty());
    EXPECT_THAT(gpu.backend->choices(), Contains(Pair(_, "traind-matrix:" + GetParam())));
  }
};

INSTANTIATE_TEST_SUITE_P(Emulated, Families, testing::Values("sm_80", "gfx942", "gfx1100"),
                         [](const auto& each) { return each.param; });

TEST_P(Families, ProductsConform) { expect_conformance(device(), product_cases(), DType::kBF16); }

TEST_P(Families, ProductsConformInFp16AndTheOtherOrder) {
  std::vector<Case> cases = product_cases();
  if (!is_slow_run()) std::erase_if(cases, [](const Case& subject) { return subject.name != "conv 3x3"; });
  emulator::Options other = device();
  other.reversed = !other.reversed;
  expect_conformance(other, cases, DType::kF16);
}

TEST_P(Families, RandomConvolutionsConform) {
  if (!is_slow_run()) GTEST_SKIP() << "set TRAIND_SLOW=1 to run it";
  for (uint64_t seed = 100; const int multiprocessors : {1, 132}) {
    std::vector<Case> cases(15);
    std::ranges::generate(cases, [&] { return conformance::random_convolution(seed++); });
    expect_conformance(device(multiprocessors), cases, DType::kBF16);
  }
}

Launch matmul_launch(int64_t rows, int64_t depth, int64_t columns) {
  const auto dense = [](const Shape& shape) { return View{0, DType::kBF16, Layout::dense(shape)}; };
  return {&kMatmul, {}, {dense({rows, depth}), dense({depth, columns})}, {dense({rows, columns})}};
}

TEST_P(Families, TheCasesReachEveryTileAndTheWorkspaceDoesNotGrow) {
  const auto tile_of = [](const Recipe& recipe) {
    const std::string& source = recipe.dispatches.front().source;
    const size_t start = source.find("int kTileRows");
    return source.substr(start, source.find(';', source.find("int kTileColumns")) - start);
  };
  const DeviceInfo large = emulator::make_platform(device(132))->devices().front();
  std::set<std::string> in_use;
  for (int64_t rows = 16; rows <= 16384; rows *= 2) {
    for (int64_t columns = 16; columns <= 16384; columns *= 2) {
      for (const int64_t depth : {512, 100'000}) {
        const Launch launch = matmul_launch(rows, depth, columns);
        const Recipe recipe = matrix_recipe(launch, large).value();
        EXPECT_LE(recipe.workspace_bytes, layer_recipe(launch, large).workspace_bytes);
        in_use.insert(tile_of(recipe));
      }
    }
  }

  const DeviceInfo small = emulator::make_platform(device())->devices().front();
  std::set<std::string> reached;
  bool has_split = false;
  for (const Case& subject : product_cases()) {
    const ProgramPlan plan = make_plan(Trial(subject).graph(), *make_target(small), {DType::kBF16});
    for (const Launch& launch : plan.program.launches) {
      if (const std::optional<Recipe> recipe = matrix_recipe(launch, small)) {
        reached.insert(tile_of(*recipe));
        has_split |= recipe->workspace_bytes > 0;
      }
    }
  }
  EXPECT_THAT(reached, testing::IsSupersetOf(in_use));
  EXPECT_TRUE(has_split);
}

const Case kProduct{"product", [](Builder& b) {
                      const Value left = b.input({24, 40});
                      return matmul(left, b.input({40, 16}));
                    }};

TEST(MatrixTuning, AWrongLayoutIsCaughtEvenWhereTheKernelIsPinned) {
  const MatrixGpu sound({.architecture = "sm_80"});
  sound.expect_conformance({kProduct}, DType::kBF16);
  ASSERT_THAT(sound.backend->choices(), Each(Pair(_, "traind-matrix:sm_80")));
  for (const Choices& pinned : {Choices(), sound.backend->choices()}) {
    const MatrixGpu gpu({.architecture = "sm_80", .has_wrong_layout = true}, {.pinned_choices = pinned});
    gpu.expect_conformance({kProduct}, DType::kBF16);
    EXPECT_THAT(gpu.backend->choices(), Each(Pair(_, "traind")));
    EXPECT_THAT(gpu.warnings, Contains(HasSubstr("traind-matrix:sm_80 is excluded: it disagrees")));
  }
}

TEST(MatrixTuning, ThePlainKernelStaysWhereMatrixIsOffOrAJobBeganWithIt) {
  const MatrixGpu off({.architecture = "sm_80"}, {.disabled = {"matrix"}, .prefers_matrix = true});
  off.expect_conformance({kProduct}, DType::kBF16);
  ASSERT_THAT(off.backend->choices(), Each(Pair(_, "traind")));

  const MatrixGpu resumed({.architecture = "sm_80"},
                          {.pinned_choices = off.backend->choices(), .prefers_matrix = true});
  resumed.expect_conformance({kProduct}, DType::kBF16);
  EXPECT_EQ(resumed.backend->choices(), off.backend->choices());
  EXPECT_THAT(resumed.warnings, IsEmpty());
}

}  // namespace
}  // namespace traind::gpu
