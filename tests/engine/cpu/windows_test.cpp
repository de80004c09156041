#include <fmt/core.h>
#include <gtest/gtest.h>

#include "engine/ops/convolution.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/pooling.h"
#include "tests/engine/cpu/checks.h"

namespace traind::cpu {
namespace {

using conformance::Builder;

void check_depthwise(const Shape& input, int64_t kernel, int64_t stride, int64_t padding) {
  Shape weight = Shape::filled(input.rank(), kernel);
  weight[0] = input.back();
  weight.back() = 1;
  expect_matches_reference(
      {fmt::format("{} kernel {} stride {} padding {}", to_string(input), kernel, stride, padding), [=](Builder& b) {
         const Value x = b.input(input);
         return conv(x, b.input(weight), {.stride = stride, .padding = padding, .groups = input.back()});
       }});
}

TEST(Depthwise, MatchesTheReferenceOnRandomShapes) {
  Random random{1};
  const auto between = [&](int64_t least, int64_t most) -> int64_t { return least + random.below(most - least + 1); };
  for (int round = 0; round < 60; ++round) {
    const int64_t kernel = 2 * between(1, 3) + 1;
    const int64_t padding = between(0, kernel - 1);
    const int64_t least = std::max<int64_t>(1, kernel - 2 * padding);
    const Shape input{between(1, 2), between(least, 8), between(least, round % 3 == 0 ? 50 : 12), between(3, 40)};
    check_depthwise(input, kernel, between(1, 2), padding);
  }
}

TEST(Depthwise, MatchesTheReferenceOverOneAndThreeAxes) {
  check_depthwise({3, 61, 17}, 5, 2, 2);
  check_depthwise({2, 4, 5, 9, 16}, 3, 1, 1);
  check_depthwise({1, 5, 4, 9, 19}, 3, 2, 1);
}

TEST(Depthwise, SumsSeveralBlocksOfRowsOnEachThread) { check_depthwise({9, 40, 17, 16}, 3, 1, 1); }

TEST(Pooling, MatchesTheReferenceOnRandomShapes) {
  Random random{2};
  const auto between = [&](int64_t least, int64_t most) -> int64_t { return least + random.below(most - least + 1); };
  for (int round = 0; round < 40; ++round) {
    const int64_t kernel = between(1, 4);
    const PoolOptions options{.kernel = kernel, .stride = between(1, 3), .padding = between(0, kernel / 2)};
    Shape input{between(1, 2)};
    for (int axis = 0; axis <= round % 3; ++axis) input.push_back(between(kernel, round % 3 == 2 ? 6 : 16));
    input.push_back(between(1, 90));
    const auto pool = round % 2 == 0 ? max_pool : average_pool;
    // After a ReLU many values are equal, and the first must win.
    expect_matches_reference(
        {fmt::format("round {}", round), [=](Builder& b) { return pool(relu(b.input(input)), options); }});
  }
}

}  // namespace
}  // namespace traind::cpu
