// The product kernel on each vendor's matrix instructions, and how the tuner treats it.

#include <gmock/gmock.h>

#include <set>

#include "base/environment.h"
#include "engine/backends/gpu/backend.h"
#include "engine/backends/gpu/layers/mma.h"
#include "engine/backends/gpu/target.h"
#include "engine/conformance/check.h"
#include "engine/ops/convolution.h"
#include "engine/ops/matmul.h"
#include "engine/passes/loop_nest.h"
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

TEST_P(Families, RandomConvolutionsConformWithPasses) {
  if (!is_slow_run()) GTEST_SKIP() << "set TRAIND_SLOW=1 to run it";
  std::vector<Case> cases(12);
  std::ranges::generate(cases,
                        [seed = uint64_t{200}]() mutable { return conformance::random_convolution(seed++, true); });
  const MatrixGpu gpu(device(3));
  gpu.expect_conformance(cases, DType::kBF16);
  EXPECT_THAT(gpu.warnings, IsEmpty());
  for (const char* const op : {"fused_conv ", "fused_conv_input_gradient "}) {
    EXPECT_THAT(gpu.backend->choices(), Contains(Pair(testing::StartsWith(op), "traind-matrix:" + GetParam())));
  }
}

TEST_P(Families, CarriedPassesConform) {
  const MatrixGpu gpu(device());
  gpu.expect_conformance(conformance::carried_cases(), DType::kBF16);
  EXPECT_THAT(gpu.warnings, IsEmpty());
  EXPECT_THAT(gpu.backend->choices(), Each(Pair(_, "traind-matrix:" + GetParam())));
}

// Many blocks then share each result, and end in the other order.
TEST_P(Families, CarriedPassesConformInFp16OnALargeDevice) {
  std::vector<Case> cases = conformance::carried_cases();
  if (!is_slow_run()) cases.resize(1);
  emulator::Options large = device(132);
  large.reversed = !large.reversed;
  expect_conformance(large, cases, DType::kF16);
}

TEST_P(Families, TheCasesReachEveryWayOfCarrying) {
  const DeviceInfo small = emulator::make_platform(device())->devices().front();
  std::vector<std::string> sources;
  bool has_samples = false;
  bool has_slice = false;
  for (const Case& subject : conformance::carried_cases()) {
    const ProgramPlan plan = make_plan(Trial(subject).graph(), *make_target(small), {DType::kBF16});
    for (const Launch& launch : plan.program.launches) {
      if (product_step(launch) == nullptr) continue;
      const Recipe recipe = matrix_recipe(launch, small).value_or(Recipe());
      ASSERT_FALSE(recipe.dispatches.empty());
      sources.push_back(recipe.dispatches.front().source);
      has_slice |=
          launch.op == fused_product_op(kConv) && !std::ranges::all_of(launch.inputs, &Layout::is_dense, &View::layout);
      const Launch& last = launch.get<Compound>().steps.back().launch;
      has_samples |= last.op == &kFused && LoopNest(last).result_count > last.get<FusedKernel>().domain.back();
    }
  }
  for (const auto& [first, second] : std::initializer_list<std::pair<const char*, const char*>>{
           {"kMakesLeft = true", "kReduces = true"},
           {"kMakesRight = true", "kIsSplit = true"},
           {"kReduces = true", "using Result = PhaseInputs"},
           {"kReduces = true", "kLeftVector = 1"},
           {"kReduces = true", "kWidth = 1"},
           {"kReduces = true", "kWidth = 4"},
           {"kHasEpilogue = true", "kReduces = false"},
           {"kHasEpilogue = true", "kStoresProduct = true"},
           {"kHasEpilogue = true", "kStoresProduct = false"},
       }) {
    const auto has_both = [&](const std::string& source) {
      return source.find(first) != std::string::npos && source.find(second) != std::string::npos;
    };
    EXPECT_TRUE(std::ranges::any_of(sources, has_both)) << first << ", " << second;
  }
  EXPECT_TRUE(has_samples);
  EXPECT_TRUE(has_slice);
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

const Case kStem = conformance::carried_cases()[1];

TEST(MatrixTuning, AWrongLayoutIsCaughtInKernelsThatCarryPasses) {
  const MatrixGpu gpu({.architecture = "sm_80", .has_wrong_layout = true}, {});
  gpu.expect_conformance({kStem}, DType::kBF16);
  EXPECT_THAT(gpu.backend->choices(), Each(Pair(_, "traind")));
  EXPECT_THAT(gpu.warnings, Contains(testing::ContainsRegex("^fused_conv .* is excluded: it disagrees")));
}

TEST(MatrixTuning, WhereCarryingLosesThePassesRunAroundTheBareProductsWinner) {
  const MatrixGpu carrying({.architecture = "sm_80"});
  carrying.expect_conformance({kStem}, DType::kBF16);
  Choices pinned = carrying.backend->choices();
  for (auto& [signature, name] : pinned) name = signature.starts_with("fused_") ? "traind" : "library";
  ASSERT_THAT(pinned, Contains(Pair(_, "traind")));

  struct Counted final : Kernel {
    Counted(std::unique_ptr<Kernel> counted, int& count) : kernel(std::move(counted)), runs(count) {}
    void run(const Addresses& addresses) override {
      ++runs;
      kernel->run(addresses);
    }
    std::unique_ptr<Kernel> kernel;
    int& runs;
  };
  std::map<const OpDef*, int> runs;
  GpuBackend* backend = nullptr;
  const auto library = [&](Driver& /*driver*/, const Launch& launch) {
    return std::vector<Candidate>{
        {"library", [&, launch] { return std::make_unique<Counted>(backend->compile(launch), runs[launch.op]); }}};
  };
  const MatrixGpu gpu({.architecture = "sm_80", .candidates = library},
                      {.pinned_choices = pinned, .disabled = {"graphs"}});
  backend = gpu.backend.get();
  gpu.expect_conformance({kStem}, DType::kBF16);
  EXPECT_EQ(gpu.backend->choices(), pinned);
  EXPECT_THAT(gpu.warnings, IsEmpty());
  // Two convolutions run as each of two programs loads, and as it runs. The first is a step of a compound launch.
  EXPECT_EQ(runs[&kConv], 8);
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
