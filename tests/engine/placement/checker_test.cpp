#include "engine/memory/checker.h"

#include <gmock/gmock.h>

#include <set>

#include "base/error.h"
#include "engine/conformance/trial.h"
#include "engine/memory/footprint.h"
#include "engine/memory/placement.h"
#include "engine/ops/matmul.h"
#include "engine/ops/view.h"
#include "engine/passes/compound.h"

namespace traind {
namespace {

void expect_rejection(const ProgramPlan& plan, const std::string& reason = "") {
  EXPECT_THAT([&] { check_plan(plan); }, testing::ThrowsMessage<Error>(testing::HasSubstr(reason)));
}

// x -> two halves of a concat -> overwritten in place -> a product with a weight -> y.
class SmallPlan : public testing::Test {
 protected:
  enum : BufferId { kX, kSlotOfX, kBoth, kWeight, kScratch, kY };

  static View dense(BufferId buffer, const Shape& shape) { return {buffer, DType::kF32, Layout::dense(shape)}; }
  static View half(int64_t index) { return {kBoth, DType::kF32, slice(Layout::dense({8, 16}), 1, index * 8, 8)}; }

  static Launch copy(const View& from, const View& to) {
    return {&kFused, FusedKernel{to.layout.shape, {{ScalarOp::kLoad}}, {{0, 0}}}, {from}, {to}, "copy"};
  }

  ProgramPlan plan{
      .program =
          {.buffers = {{BufferKind::kInput, 256, "x"},
                       {BufferKind::kSlot, 256, "x"},
                       {BufferKind::kTemporary, 512, "both"},
                       {BufferKind::kState, 512, "weight"},
                       {BufferKind::kTemporary, 256, "scratch"},
                       {BufferKind::kOutput, 256, "y"}},
           .launches =
               {copy(dense(kX, {8, 8}), half(0)),
                copy(half(0), half(1)),
                copy(dense(kBoth, {8, 16}), dense(kBoth, {8, 16})),
                {&kMatmul, {}, {dense(kBoth, {8, 16}), dense(kWeight, {16, 8})}, {dense(kY, {8, 8})}, "fc", kScratch}}},
      .offsets = {0, 256, 512, 0, 1024, 0},
      .arena_bytes = 1280};
  std::vector<Launch>& launches = plan.program.launches;
};

TEST_F(SmallPlan, IsSound) { EXPECT_NO_THROW(check_plan(plan)); }

TEST_F(SmallPlan, CannotLackASlice) {
  launches.erase(launches.begin() + 1);
  expect_rejection(plan, "at launch 1 (fused of copy): b2 (both) is needed before all of it was written");
}

TEST_F(SmallPlan, CannotLoseASliceBetweenItsWriters) {
  launches[1] = copy(dense(kX, {8, 8}), half(1));
  EXPECT_NO_THROW(check_plan(plan));
  const BufferId intruder = plan.program.add_buffer({BufferKind::kTemporary, 256, "intruder"});
  plan.offsets.push_back(768);
  launches.insert(launches.begin() + 1, copy(dense(kX, {8, 8}), dense(intruder, {8, 8})));
  expect_rejection(plan, "b2 (both) is needed after b6 (intruder) took its place");
}

TEST_F(SmallPlan, CannotOverwriteAnInputThroughAnotherLayout) {
  launches[1].outputs[0].layout.offset = 7;
  expect_rejection(plan, "writes b2 (both) while it reads b2 (both)");
  launches[1].outputs[0].layout = {{8, 8}, {1, 16}};
  expect_rejection(plan, "writes b2 (both) while it reads b2 (both)");
}

TEST_F(SmallPlan, CannotReduceOrMultiplyInPlace) {
  plan.offsets[kY] = plan.offsets[kBoth];
  expect_rejection(plan, "writes b5 (y) while it reads b2 (both)");
  std::any_cast<FusedKernel&>(launches[2].attributes).stores[0].reduction = Reduction::kSum;
  expect_rejection(plan, "at launch 2");
}

TEST_F(SmallPlan, AnEpilogueOverwritesOnlyWhatItAloneReads) {
  const BufferId product = plan.program.add_buffer({BufferKind::kTemporary, 256, "product"});
  plan.offsets.push_back(0);
  Launch epilogue = copy(dense(kX, {8, 8}), dense(kY, {8, 8}));
  epilogue.inputs.push_back(dense(product, {8, 8}));
  Launch matmul = launches[3];
  matmul.outputs[0].buffer = product;
  const auto carry = [&] {
    launches[3] = make_compound(*fused_product_op(kMatmul), {matmul, epilogue}, plan.program, {product});
    launches[3].workspace = kScratch;
  };
  carry();
  ASSERT_EQ(plan.offsets[kY], plan.offsets[kX]);
  EXPECT_NO_THROW(check_plan(plan));
  matmul.inputs[0] = dense(kX, {8, 8});
  carry();
  expect_rejection(plan, "writes b5 (y) while it reads b0 (x)");
}

TEST_F(SmallPlan, CannotShareAWorkspace) {
  plan.offsets[kScratch] = plan.offsets[kY];
  expect_rejection(plan, "writes b5 (y) and b4 (scratch) to the same bytes");
  plan.offsets[kScratch] = 768;
  expect_rejection(plan, "writes b4 (scratch) while it reads b2 (both)");
}

TEST_F(SmallPlan, CannotBorrowASlot) {
  plan.offsets[kScratch] = plan.offsets[kSlotOfX];
  expect_rejection(plan, "b1 (x) is needed after b4 (scratch) took its place");
}

TEST_F(SmallPlan, CannotLoseAnOutput) {
  launches.push_back(copy(half(0), dense(kX, {8, 8})));
  expect_rejection(plan, "between runs: b5 (y) is needed after b0 (x) took its place");
}

TEST_F(SmallPlan, CannotReachOutside) {
  plan.offsets[kScratch] = 1028;
  plan.arena_bytes = 2048;
  expect_rejection(plan, "no aligned part of an arena of 2048");
  plan.offsets[kScratch] = 2048;
  expect_rejection(plan, "b4 (scratch) is at [2048, 2304)");
  launches[3].inputs[1].layout.offset = 1;
  expect_rejection(plan, "spans bytes [4, 516) of b3 (weight), which has 512");
}

struct SmallWorkspaces : Target {
  int64_t workspace_bytes(const Launch& launch) const override { return launch.op == &kFused ? 0 : 1000; }
  bool stages_inputs() const override { return true; }
};

TEST(Checker, AcceptsRandomPlansAndCatchesEachCorruption) {
  int overlaps = 0;
  int omissions = 0;
  for (uint64_t seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    const conformance::Trial trial(conformance::random_graph(seed));
    const ProgramPlan plan = make_plan(trial.graph(), SmallWorkspaces());
    ASSERT_NO_THROW(check_plan(plan));

    const std::vector<Lifetime> lifetimes = find_lifetimes(plan.program);
    Random random{seed};
    for (int attempt = 0; attempt < 20; ++attempt) {
      const int64_t moved = random.below(std::ssize(lifetimes));
      const int64_t victim = random.below(std::ssize(lifetimes));
      const Lifetime& own = lifetimes[moved];
      const Lifetime& other = lifetimes[victim];
      if (own.empty() || own.begin <= other.begin || own.begin + 1 >= other.end) continue;
      if (plan.program.buffers[victim].kind == BufferKind::kTemporary) {
        ProgramPlan corrupt = plan;
        corrupt.offsets[moved] = plan.offsets[victim];
        corrupt.arena_bytes *= 2;
        expect_rejection(corrupt);
        ++overlaps;
      }
    }

    // Only the last launch to write an output is sure to be missed.
    for (size_t index = 0; index < plan.program.launches.size(); ++index) {
      if (plan.program.buffers[plan.program.launches[index].outputs[0].buffer].kind != BufferKind::kOutput) continue;
      ProgramPlan corrupt = plan;
      corrupt.program.launches.erase(corrupt.program.launches.begin() + index);
      expect_rejection(corrupt, "is needed");
      ++omissions;
    }
  }
  EXPECT_GT(overlaps, 40);
  EXPECT_GT(omissions, 40);
}

TEST(Footprints, AgreeWithSetsOfElements) {
  Random random{7};
  const auto draw = [&] {
    Layout layout = Layout::dense(random.below(4) == 0 ? Shape{4, 2, 3} : Shape{2, 3, 4});
    for (int cuts = random.below(3); cuts > 0; --cuts) {
      const int axis = random.below(3);
      const int64_t begin = random.below(layout.shape[axis]);
      layout = slice(layout, axis, begin, 1 + random.below(layout.shape[axis] - begin));
    }
    std::set<int64_t> elements;
    for (int64_t i = 0; i < layout.shape.count(); ++i) {
      const auto& [shape, strides, offset] = layout;
      elements.insert(offset + i / shape[2] / shape[1] * strides[0] + i / shape[2] % shape[1] * strides[1] +
                      i % shape[2] * strides[2]);
    }
    return std::pair(Footprint::of({0, DType::kF32, layout}, 512), elements);
  };
  for (int round = 0; round < 3000; ++round) {
    const auto [read, wanted] = draw();
    Coverage coverage;
    std::set<int64_t> covered;
    for (int writes = 0; writes < 5; ++writes) {
      const auto [written, elements] = draw();
      if (elements.size() == 24) continue;
      coverage.add(written);
      covered.insert(elements.begin(), elements.end());
      ASSERT_EQ(coverage.contains(read), std::ranges::includes(covered, wanted)) << round;
      ASSERT_EQ(written.intersects(read), std::ranges::find_first_of(elements, wanted) != elements.end()) << round;
    }
  }
}

}  // namespace
}  // namespace traind
