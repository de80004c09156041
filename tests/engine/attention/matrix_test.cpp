// Attention on each vendor's matrix instructions, and the memory that attention takes on any kernel.

#include <fmt/core.h>
#include <gmock/gmock.h>

#include "engine/backends/gpu/known_devices.h"
#include "engine/backends/gpu/layers/mma.h"
#include "engine/conformance/check.h"
#include "engine/ops/attention.h"
#include "engine/ops/view.h"
#include "tests/engine/gpu/checks.h"

namespace traind::gpu {
namespace {

using conformance::Builder;
using conformance::Case;
using conformance::Trial;
using testing::_;
using testing::Each;
using testing::HasSubstr;
using testing::Pair;

Case cross_attention(int64_t queries, int64_t keys, int64_t head_size) {
  return {fmt::format("{} queries, {} keys, heads of {}", queries, keys, head_size), [=](Builder& b) {
            const Value q = b.input({1, queries, 2, head_size}, -2, 2);
            const Value k = b.input({1, keys, 2, head_size}, -2, 2);
            return attention(q, k, b.input(k.shape()));
          }};
}

// Every score is about -160, so a key of zeros that pads a tile would outweigh the real ones beyond fp32's range.
Value attention_with_low_scores(Builder& b) {
  const Value q = b.input({1, 5, 1, 64}, 4, 5);
  const Value k = b.input({1, 5, 1, 64}, -5, -4);
  return attention(q, k, b.input(k.shape()));
}

// The conformance cases that the matrix kernels take.
std::vector<Case> shared_cases() {
  std::vector<Case> cases = conformance::layer_cases();
  std::erase_if(cases, [](const Case& subject) {
    return !subject.name.starts_with("attention") || subject.name == "attention, transposed";
  });
  return cases;
}

struct Outcome {
  Choices choices;
  std::vector<std::string> warnings;
};

// The kernels round the probabilities and their gradients to 16 bits, as those are operands of matrix instructions.
Outcome expect_conformance(const emulator::Options& device, const std::vector<Case>& cases, DType precision) {
  Outcome outcome;
  const EmulatedGpu gpu(
      device, {.warn = [&](const std::string& line) { outcome.warnings.push_back(line); }, .prefers_matrix = true});
  std::vector<ProgramPlan> plans;
  plans.reserve(cases.size());
  for (const Case& subject : cases) plans.push_back(make_plan(Trial(subject).graph(), *gpu.backend, {precision}));
  gpu.backend->compile_ahead(plans);
  for (const Case& subject : cases) {
    EXPECT_NO_THROW(check_16_bits(subject, *gpu.backend, precision, reference::Rounding::kAlsoInside)) << subject.name;
  }
  outcome.choices = gpu.backend->choices();
  EXPECT_FALSE(outcome.choices.empty());
  return outcome;
}

class MatrixAttention : public testing::TestWithParam<std::string> {
 protected:
  static emulator::Options device(bool reversed) {
    return {.lanes = GetParam() == "gfx942" ? 64 : 32, .reversed = reversed, .architecture = GetParam()};
  }

  static void expect_matrix_kernels_to_conform(const std::vector<Case>& cases, DType precision, bool reversed) {
    const auto [choices, warnings] = expect_conformance(device(reversed), cases, precision);
    EXPECT_THAT(warnings, testing::IsEmpty());
    EXPECT_THAT(choices, Each(Pair(_, "traind-matrix:" + GetParam())));
  }
};

INSTANTIATE_TEST_SUITE_P(Emulated, MatrixAttention, testing::Values("sm_80", "gfx942", "gfx1100"),
                         [](const auto& each) { return each.param; });

TEST_P(MatrixAttention, ConformsInBf16) {
  expect_matrix_kernels_to_conform(shared_cases(), DType::kBF16, /*reversed=*/false);
}

TEST_P(MatrixAttention, ConformsWithMasks) {
  std::vector<Case> cases = conformance::token_cases();
  std::erase_if(cases, [](const Case& subject) {
    return !subject.name.starts_with(is_slow_run() ? "attention" : "attention, every");
  });
  const auto [choices, warnings] = expect_conformance(device(/*reversed=*/false), cases, DType::kBF16);
  EXPECT_THAT(warnings, testing::IsEmpty());
  for (const auto& [signature, kernel] : choices) {
    EXPECT_EQ(kernel, signature.starts_with("attention_bias") ? "traind" : "traind-matrix:" + GetParam()) << signature;
  }
}

TEST_P(MatrixAttention, ConformsInFp16WithLowScoresAndInTheOtherOrder) {
  expect_matrix_kernels_to_conform({{"low scores", attention_with_low_scores}, cross_attention(65, 129, 64)},
                                   DType::kF16, /*reversed=*/true);
}

TEST_P(MatrixAttention, ConformsAtEveryHeadSize) {
  if (!is_slow_run()) GTEST_SKIP() << "set TRAIND_SLOW=1 to run it";
  // Each side has counts on, just under and just over the edges of a tile, a stage and a block.
  constexpr std::array<int64_t, 16> kTokens{2, 129, 16, 63, 33, 128, 15, 65, 32, 97, 17, 64, 31, 145, 48, 49};
  std::vector<Case> cases;
  cases.reserve(kTokens.size());
  for (size_t index = 0; index < kTokens.size(); ++index) {
    cases.push_back(
        cross_attention(kTokens[index], kTokens[(index + 5) % kTokens.size()], 8 * (std::ssize(cases) + 1)));
  }
  expect_matrix_kernels_to_conform(cases, DType::kBF16, /*reversed=*/true);
}

TEST_P(MatrixAttention, AWrongLayoutIsCaughtAndThePlainKernelsRun) {
  emulator::Options faulty = device(/*reversed=*/false);
  faulty.has_wrong_layout = true;
  const auto [choices, warnings] = expect_conformance(faulty, {cross_attention(17, 17, 16)}, DType::kBF16);
  EXPECT_THAT(choices, Each(Pair(_, "traind")));
  EXPECT_THAT(warnings, testing::Contains(HasSubstr("is excluded: it disagrees")));
}

std::vector<Launch> launches_over(const Layout& layout) {
  const View x{0, DType::kBF16, layout};
  const View result{0, DType::kBF16, Layout::dense(layout.shape)};
  const View log_sums{0, DType::kF32, Layout::dense({layout.shape[0], layout.shape[2], layout.shape[1]})};
  return {
      {&kAttention, AttentionAttributes{0.125}, {x, x, x}, {result, log_sums}},
      {&kAttentionGradient, AttentionAttributes{0.125}, {x, x, x, result, log_sums, result}, {result, result, result}}};
}

TEST(AttentionRecipes, KeepNoScoresInMemory) {
  constexpr int64_t kTokens = 4097;
  for (const char* name : {"a100", "mi300x", "w7900"}) {
    const DeviceInfo& device = find_known_device(name).info;
    for (const Launch& launch : launches_over(Layout::dense({1, kTokens, 1, 64}))) {
      EXPECT_LE(layer_recipe(launch, device).workspace_bytes, kTokens * size_of(DType::kF32));
      const Recipe recipe = matrix_recipe(launch, device).value_or(Recipe{});
      EXPECT_EQ(recipe.workspace_bytes, 0);
      EXPECT_EQ(recipe.dispatches.size(), 1);
    }
  }
}

TEST(AttentionRecipes, LeaveWideAndMisalignedHeadsToThePlainKernels) {
  const Layout wide = Layout::dense({2, 9, 2, 136});
  for (const Layout& layout :
       {wide, slice(wide, 3, 0, 20), slice(wide, 3, 4, 64), Layout{{2, 9, 2, 8}, {144, 1, 72, 9}}}) {
    for (const Launch& launch : launches_over(layout)) {
      EXPECT_FALSE(matrix_recipe(launch, find_known_device("a100").info)) << to_string(layout.shape);
    }
  }
}

}  // namespace
}  // namespace traind::gpu
