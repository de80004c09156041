// The CPU's products beside the reference back end's, on seeded shapes.

#include <fmt/core.h>
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <cmath>
#include <cstring>

#include "engine/backends/cpu/products/convolutions.h"
#include "engine/backends/reference/backend.h"
#include "engine/ops/attention.h"
#include "engine/ops/matmul.h"
#include "engine/tensor/random.h"

namespace traind::cpu {
namespace {

using Factory = std::function<KernelPtr(const Launch&)>;

// Floats that start as NaN, between two guards of NaN: reading what was not written shows, as does writing outside.
class Guarded {
 public:
  explicit Guarded(int64_t count) : count_(count), lines_((count + 15) / 16 + 2 * kGuardLines) {
    std::memset(lines_.data(), 0xFF, lines_.size() * sizeof(Line));
  }

  float* data() { return lines_[kGuardLines].floats; }
  std::byte* address() { return reinterpret_cast<std::byte*>(data()); }
  int64_t count() const { return count_; }

  bool guards_hold() {
    const std::vector<unsigned char> guard(kGuardLines * sizeof(Line), 0xFF);
    return std::memcmp(lines_.data(), guard.data(), guard.size()) == 0 &&
           std::memcmp(data() + count_, guard.data(), guard.size()) == 0;
  }

 private:
  static constexpr int64_t kGuardLines = 16;
  struct alignas(64) Line {
    float floats[16];
  };

  int64_t count_;
  std::vector<Line> lines_;
};

std::vector<Guarded> memory_for(const std::vector<View>& views) {
  std::vector<Guarded> memory;
  for (const View& view : views) {
    int64_t last = 0;
    for (int axis = 0; axis < view.layout.shape.rank(); ++axis) {
      last += (view.layout.shape[axis] - 1) * view.layout.strides[axis];
    }
    memory.emplace_back(last + 1);
  }
  return memory;
}

std::vector<Guarded> run(Kernel& kernel, const Launch& launch, std::vector<Guarded>& inputs, int64_t workspace_bytes) {
  std::vector<Guarded> outputs = memory_for(launch.outputs);
  Guarded workspace(workspace_bytes / 4);
  Addresses addresses{.workspace = workspace.address()};
  for (Guarded& input : inputs) addresses.inputs.push_back(input.address());
  for (Guarded& output : outputs) addresses.outputs.push_back(output.address());
  kernel.run(addresses);
  EXPECT_TRUE(workspace.guards_hold());
  for (Guarded& output : outputs) EXPECT_TRUE(output.guards_hold());
  return outputs;
}

View view(const Layout& layout) { return {0, DType::kF32, layout}; }
View dense(const Shape& shape) { return view(Layout::dense(shape)); }

class Products : public testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  int64_t between(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(random_.uniform(0, static_cast<double>(most - least + 1)));
  }

  std::vector<Guarded> random_inputs(const Launch& launch) {
    std::vector<Guarded> inputs = memory_for(launch.inputs);
    for (Guarded& input : inputs) {
      std::generate_n(input.data(), input.count(), [&] { return static_cast<float>(random_.uniform(-1, 1)); });
    }
    return inputs;
  }

  // Returns the reference's outputs.
  static std::vector<Guarded> check(const Launch& launch, const Factory& make, std::vector<Guarded>& inputs) {
    const auto reference = make_reference_backend();
    std::vector<Guarded> expected = run(*reference->compile(launch), launch, inputs, 0);
    const KernelPtr kernel = make(launch);
    const int64_t workspace_bytes = kernel->workspace_bytes();
    kernel->prepare();
    std::vector<Guarded> found = run(*kernel, launch, inputs, workspace_bytes);
    for (size_t index = 0; index < found.size(); ++index) {
      const float* ours = found[index].data();
      const float* theirs = expected[index].data();
      float largest = 0;
      float worst = 0;
      for (int64_t i = 0, count = found[index].count(); i < count; ++i) {
        largest = std::fmax(largest, std::fabs(theirs[i]));
        worst = std::isnan(ours[i]) ? INFINITY : std::fmax(worst, std::fabs(ours[i] - theirs[i]));
      }
      EXPECT_LE(worst, 1e-5 * largest) << "output " << index << " of " << launch.op->name;
    }
    return expected;
  }

  void check(const Launch& launch, const Factory& make) {
    std::vector<Guarded> inputs = random_inputs(launch);
    check(launch, make, inputs);
  }

  void check_passes(const Convolution& conv, const Factory& make) {
    const View x = dense(conv.input_shape());
    const View weight = dense(conv.weight_shape());
    const View y = dense(conv.output_shape());
    SCOPED_TRACE(fmt::format("{} to {}, {}", to_string(x.layout.shape), conv.out_channels, to_string(conv.window)));
    check({&kConv, conv, {x, weight}, {y}}, make);
    check({&kConvInputGradient, conv, {y, weight}, {x}}, make);
    check({&kConvWeightGradient, conv, {x, y}, {weight}}, make);
  }

  // Either way round, with gaps between the rows and at times between the elements.
  View random_matrix(int64_t rows, int64_t columns) {
    const int64_t step = between(0, 5) == 0 ? 2 : 1;
    const int64_t gap = between(0, 3);
    return view(
        {{rows, columns}, between(0, 1) == 0 ? Dims{columns * step + gap, step} : Dims{step, rows * step + gap}});
  }

 private:
  Random random_{7};
};

Convolution convolution(const Shape& input, int64_t outs, const PerAxis& kernel, const ConvOptions& options) {
  const Window window = Window::over(input, kernel, options.stride, options.padding, options.dilation);
  return {window, input[0], input.back(), outs, 1};
}

Factory winograd(WinogradTile tile) {
  return [tile](const Launch& launch) { return make_winograd_conv(launch, tile); };
}

TEST_P(Products, MatmulReadsAnyStrides) {
  for (int trial = 0; trial < 60; ++trial) {
    std::array<int64_t, 3> extents{between(1, 40), between(1, 40), between(1, 40)};
    extents[trial % 3] *= between(1, 30);
    const auto [rows, depth, columns] = extents;
    SCOPED_TRACE(fmt::format("{} x {} x {}", rows, depth, columns));
    check({&kMatmul, {}, {random_matrix(rows, depth), random_matrix(depth, columns)}, {dense({rows, columns})}},
          make_matmul);
  }
}

TEST_P(Products, DirectConvolutionTakesAnyWindow) {
  for (int trial = 0; trial < 45; ++trial) {
    const int rank = 1 + trial % 3;
    std::vector<int64_t> input{between(1, 3)};
    std::array<std::vector<int64_t>, 4> window;
    auto& [kernel, stride, padding, dilation] = window;
    for (int axis = 0; axis < rank; ++axis) {
      kernel.push_back(between(1, 6 - rank));
      stride.push_back(between(1, 3));
      padding.push_back(between(0, 4 - rank));
      dilation.push_back(between(1, 2));
      const int64_t least = std::max<int64_t>((kernel.back() - 1) * dilation.back() + 1 - 2 * padding.back(), 1);
      input.push_back(least + between(0, 12 / rank));
    }
    input.push_back(between(1, 36));
    check_passes(convolution(Shape(input), between(1, 36), Dims(kernel), {Dims(stride), Dims(padding), Dims(dilation)}),
                 make_direct_conv);
  }
}

TEST_P(Products, DirectConvolutionIsCutIntoBlocks) {
  check_passes(convolution({2, 2, 3, 100}, 270, 3, {.padding = 1}), make_direct_conv);
  check_passes(convolution({3, 60, 61, 3}, 20, 3, {.stride = 2, .padding = 1}), make_direct_conv);
  check_passes(convolution({1, 150, 150, 20}, 2, 2, {.stride = 2}), make_direct_conv);
  check_passes(convolution({1, 32, 32, 3}, 70, 16, {.stride = 16}), make_direct_conv);
  check_passes(convolution({2, 40, 40, 24}, 40, 1, {}), make_direct_conv);
}

TEST_P(Products, WinogradTakesAnyExtentAndPadding) {
  for (int trial = 0; trial < 16; ++trial) {
    const int64_t padding = trial / 2 % 4;
    const Shape input{between(1, 2), between(3, 9), between(3, 13), between(1, 26)};
    check_passes(convolution(input, between(1, 26), 3, {.padding = padding}), winograd({1, 2 + trial % 2 * 2}));
  }
  for (int trial = 0; trial < 12; ++trial) {
    const Shape input{between(1, 2), between(3, 6), between(3, 6), between(3, 6), between(1, 12)};
    const Convolution conv = convolution(input, between(1, 12), 3, {.padding = {between(0, 2), between(0, 1), 1}});
    check_passes(conv, winograd({1 << trial % 3, 2 + trial % 2 * 2}));
  }
  check_passes(convolution({1, 3, 6, 6, 9}, 8, {1, 3, 3}, {.padding = 1}), winograd({1, 4}));
}

TEST_P(Products, WinogradIsCutIntoBlocks) {
  check_passes(convolution({1, 2, 3, 270}, 260, 3, {.padding = 1}), winograd({1, 4}));
  check_passes(convolution({2, 20, 110, 8}, 8, 3, {.padding = 1}), winograd({1, 2}));
  check_passes(convolution({1, 3, 70, 130}, 3, 3, {.padding = 1}), winograd({1, 4}));
  check_passes(convolution({1, 2, 2, 3, 120}, 110, 3, {.padding = 1}), winograd({4, 4}));
}

TEST_P(Products, AttentionTakesAnyLengths) {
  for (int trial = 0; trial < 8; ++trial) {
    const Shape queries{between(1, 2), between(1, 160), between(1, 2), between(1, 40)};
    const Shape keys{queries[0], between(2, 80), queries[2], queries[3]};
    SCOPED_TRACE(fmt::format("{} on {}", to_string(queries), to_string(keys)));
    const View q = dense(queries);
    const View k = dense(keys);
    const View log_sums = dense({queries[0], queries[2], queries[1]});
    const Launch forward{&kAttention, AttentionAttributes{0.5}, {q, k, k}, {q, log_sums}};
    std::vector<Guarded> inputs = random_inputs(forward);
    for (Guarded& output : check(forward, make_attention, inputs)) inputs.push_back(std::move(output));
    inputs.push_back(std::move(random_inputs(forward)[0]));
    check({&kAttentionGradient, AttentionAttributes{0.5}, {q, k, k, q, log_sums, q}, {q, k, k}}, make_attention,
          inputs);
  }
}

// 0 leaves the choice to Highway, and the rest are the lesser instruction sets that this processor has.
std::vector<int64_t> targets() {
  std::vector<int64_t> found;
  for (const int64_t target : {HWY_AVX3, HWY_AVX2, HWY_SSE4, HWY_NEON}) {
    if ((hwy::SupportedTargets() & target) != 0) found.push_back(found.empty() ? 0 : target);
  }
  return found;
}

INSTANTIATE_TEST_SUITE_P(Targets, Products, testing::ValuesIn(targets()),
                         [](const auto& info) { return info.param == 0 ? "Best" : hwy::TargetName(info.param); });

Launch forward_pass(const Shape& input, int64_t outs) { return {&kConv, convolution(input, outs, 3, {.padding = 1})}; }

TEST(Choice, SkipsPaddingOnTinyMapsAndTakesWinogradOnLargeOnes) {
  EXPECT_FALSE(best_winograd_tile(forward_pass({128, 1, 1, 512}, 512)));
  EXPECT_FALSE(best_winograd_tile(forward_pass({128, 2, 2, 256}, 256)));
  EXPECT_FALSE(best_winograd_tile(forward_pass({2, 64, 64, 64, 1}, 32)));
  EXPECT_EQ(best_winograd_tile(forward_pass({16, 56, 56, 64}, 64)).value().side, 4);
  EXPECT_EQ(best_winograd_tile(forward_pass({2, 64, 64, 64, 32}, 32)).value().depth, 4);
}

TEST(Workspace, DoesNotGrowWithTheBatch) {
  for (const OpDef* op : {&kConv, &kConvInputGradient, &kConvWeightGradient}) {
    const auto bytes = [&](int64_t batch) {
      return make_convolution({op, forward_pass({batch, 56, 56, 64}, 64).attributes})->workspace_bytes();
    };
    EXPECT_EQ(bytes(4096), bytes(512));
  }
}

}  // namespace
}  // namespace traind::cpu
