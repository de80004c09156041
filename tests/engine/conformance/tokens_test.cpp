// The conformance cases compare back ends with the reference. These tests pin down what the ops mean.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>

#include "base/error.h"
#include "engine/backends/cpu/backend.h"
#include "engine/backends/reference/backend.h"
#include "engine/conformance/check.h"
#include "engine/ops/attention.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/gather.h"
#include "engine/ops/matmul.h"
#include "engine/ops/reduction.h"
#include "engine/ops/view.h"
#include "engine/passes/narrow.h"

namespace traind::conformance {
namespace {

using testing::ElementsAre;
using Numbers = std::vector<double>;

// On the CPU, with these contents in the first inputs. The gradients are those of the result's sum.
Results run(const std::function<Value(Builder&)>& build, const std::vector<Numbers>& contents) {
  Trial trial({"case", build});
  for (size_t i = 0; i < contents.size(); ++i) trial.inputs()[i].contents = contents[i];
  std::ranges::fill(trial.inputs().back().contents, 1);
  return trial.run(*make_cpu_backend());
}

// An integer result, put together from halves that floats hold.
Numbers integers_of(const std::function<Value(Builder&)>& build, const std::vector<Numbers>& contents) {
  const auto halves = [&](Builder& b) {
    const Value x = build(b);
    return cast(concat({x / 65536, x - x / 65536 * 65536}, 0), DType::kF32);
  };
  const Numbers both = run(halves, contents).front().second;
  Numbers whole(both.size() / 2);
  for (size_t i = 0; i < whole.size(); ++i) whole[i] = both[i] * 65536 + both[whole.size() + i];
  return whole;
}

TEST(Integers, AreExactBeyondTheFloats) {
  const auto apply_to_pairs = [](const std::function<Value(Value, Value)>& op) {
    const auto build = [&](Builder& b) {
      const Value x = b.integers({3}, 1);
      return op(x, b.integers({3}, 1));
    };
    return integers_of(build, {{16777217, -2147483647, 7}, {3, -1, 0}});
  };
  EXPECT_THAT(apply_to_pairs(std::plus{}), ElementsAre(16777220, -2147483648, 7));
  EXPECT_THAT(apply_to_pairs(std::minus{}), ElementsAre(16777214, -2147483646, 7));
  EXPECT_THAT(apply_to_pairs(std::multiplies{}), ElementsAre(50331651, 2147483647, 0));
  EXPECT_THAT(apply_to_pairs(std::divides{}), ElementsAre(5592405, 2147483647, 0));
  EXPECT_THAT(apply_to_pairs([](Value x, Value) { return sum(x, {1}); }), ElementsAre(-2130706423));
  EXPECT_THAT(apply_to_pairs([](Value x, Value) { return max(x, {1}); }), ElementsAre(16777217));
  EXPECT_THAT(apply_to_pairs([](Value x, Value y) { return select(equal(x, y * 0 + 16777216), x, y + 16777219); }),
              ElementsAre(16777222, 16777218, 16777219));
}

TEST(Integers, ACastTruncatesAndSaturates) {
  EXPECT_THAT(integers_of([](Builder& b) { return cast(b.input({5}), DType::kI32); }, {{2.9, -2.9, 1e20, -1e20, NAN}}),
              ElementsAre(2, -2, 2147483647, -2147483648, 0));
}

TEST(Integers, AConstantThatDoesNotFitIsRefused) {
  Graph graph;
  for (const double value : {0.5, 0x1p31, -0x1p31 - 1}) EXPECT_THROW(constant(graph, value, DType::kI32), Error);
}

TEST(Gather, CountsNegativeIndicesFromTheEndAndClamps) {
  const auto build = [](Builder& b) {
    const Value table = b.input({4, 2});
    return gather(table, b.integers({5}, 1));
  };
  const Results results = run(build, {{0, 1, 10, 11, 20, 21, 30, 31}, {2, -1, 2, 2147483647, -2147483648}});
  EXPECT_THAT(results[0].second, ElementsAre(20, 21, 30, 31, 20, 21, 30, 31, 0, 1));
  EXPECT_THAT(results[1].second, ElementsAre(1, 1, 0, 0, 2, 2, 2, 2));
}

TEST(Gather, TakesElementsAlongEitherAxis) {
  const auto along = [](int axis) {
    const auto build = [&](Builder& b) {
      const Value x = b.input({2, 3});
      return gather_elements(x, b.integers({2, 2}, 1), axis);
    };
    return run(build, {{0, 1, 2, 10, 11, 12}, {1, 0, -1, 1}}).front().second;
  };
  EXPECT_THAT(along(0), ElementsAre(10, 1, 10, 11));
  EXPECT_THAT(along(1), ElementsAre(1, 0, 12, 11));
}

TEST(Gather, CpuTasksThatCrossSlicesMatchTheReference) {
  for (const Shape& indices : {Shape{1, 401, 1}, Shape{3, 401, 37}}) {
    const auto build = [&](Builder& b) {
      const Value table = b.input({3, 499, 37});
      return gather_elements(table, b.integers(indices, 499), 1);
    };
    EXPECT_NO_THROW(check_fp32({"large", build}, *make_cpu_backend(), *make_reference_backend()));
  }
}

TEST(IndexFaults, NameTheSamplesEvenOfJoinedBatches) {
  const auto build = [](Builder& b) {
    const Value left = b.integers({4, 2}, 1);
    const Value right = b.integers({4, 2}, 1);
    gather(b.input({5, 3}), reshape(concat({left, right}, 0), {16}));
    return nonzero(index_faults(b.graph(), 4).failed);
  };
  EXPECT_THAT(run(build, {{4, -5, 0, 5, 0, 0, 0, 0}, {0, 0, 0, 0, 0, 0, -6, 0}})[0].second, ElementsAre(0, 1, 0, 1));
}

TEST(IndexFaults, IncludeArithmeticThatWraps) {
  const auto build = [](Builder& b) {
    const Value x = b.integers({4}, 1);
    EXPECT_FALSE(index_faults(b.graph(), 4).failed);
    static_cast<void>(x * 2 + 1);
    return nonzero(index_faults(b.graph(), 4).failed);
  };
  EXPECT_THAT(run(build, {{1073741823, 1073741824, -1073741824, -1073741825}})[0].second, ElementsAre(0, 1, 0, 1));
}

TEST(Precision, NeverNarrowsATableOrABias) {
  const auto backend = make_reference_backend();
  for (const Case& subject : token_cases()) {
    const ProgramPlan plan = make_plan(Trial(subject).graph(), *backend, {DType::kBF16});
    for (const Launch& launch : plan.program.launches) {
      if (launch.op == &kGather) {
        EXPECT_EQ(size_of(launch.inputs[0].dtype), 4) << subject.name;
      } else if (launch.op == &kAttention) {
        EXPECT_EQ(launch.inputs[0].dtype, DType::kBF16) << subject.name;
        EXPECT_EQ(launch.inputs.back().dtype, launch.inputs.size() > 3 ? DType::kF32 : DType::kBF16) << subject.name;
      }
    }
  }
}

// One head of one sample, with a bias and a causal mask: as one kernel, or from products and elementwise ops.
Value causal_head(Builder& b, bool as_kernel, double dropout) {
  constexpr int64_t kTokens = 7;
  const Shape head{1, kTokens, 1, 4};
  const Value q = b.input({kTokens, 4});
  const Value k = b.input({kTokens, 4});
  const Value v = b.input({kTokens, 4});
  const Value bias = b.input({kTokens, kTokens});
  const Value key = cast(b.integers({1}, 1000), DType::kF32);
  if (as_kernel) {
    const AttentionOptions options{.bias = bias, .causal = true, .dropout = dropout, .sample_keys = key};
    return reshape(attention(reshape(q, head), reshape(k, head), reshape(v, head), options), v.shape());
  }
  const Value column = iota(b.graph(), kTokens);
  const Value row = reshape(column, {kTokens, 1});
  const Value weights = exp(matmul(q, transpose(k)) * 0.5 + bias) * (1.0 - greater(column, row));
  const Value kept = 1.0 - greater(constant_like(q, dropout), random_uniform(random_uniform(key, row), column));
  return matmul(weights / sum(weights, {kTokens, 1}) * kept / (1 - dropout), v);
}

TEST(MaskedAttention, IsTheSoftmaxThatOrdinaryOpsGive) {
  for (const double dropout : {0.0, 0.3}) {
    const auto results = [&](bool as_kernel) {
      return run([&](Builder& b) { return causal_head(b, as_kernel, dropout); }, {});
    };
    EXPECT_NO_THROW(compare(results(true), results(false), kFp32Tolerance)) << dropout;
  }
}

TEST(MaskedAttention, GivesZerosForAQueryThatSeesNoKey) {
  const auto build = [](Builder& b) {
    const Value bias = b.input({3, 1});
    const Value v = b.input({1, 2, 1, 1});
    return attention(b.input({1, 3, 1, 1}), broadcast(constant_like(v, 1), v.shape()), v, {.bias = bias});
  };
  const Results results = run(build, {{-INFINITY, 0, -3.4e38}, {2, 6}});
  EXPECT_THAT(results[0].second, ElementsAre(0, testing::DoubleNear(4, 1e-5), 0));
  EXPECT_THAT(results[2].second, testing::Each(testing::DoubleNear(0.5, 1e-5)));
}

TEST(MaskedAttention, KeepsItsMaskWhereOnlyOneQueryIsRead) {
  for (const bool causal : {false, true}) {
    const auto results = [&](bool narrows) {
      const auto build = [&](Builder& b) {
        const Value x = b.input({2, 5, 2, 4});
        const Value bias = b.input({2, 1, causal ? 1 : 5, 5});
        const Value third = slice(attention(x, x, x, {.bias = bias, .causal = causal}), 1, 2, 1);
        return narrows ? narrow(third) : third;
      };
      return run(build, {});
    };
    EXPECT_NO_THROW(compare(results(true), results(false), kFp32Tolerance)) << causal;
  }
}

}  // namespace
}  // namespace traind::conformance
