#include "engine/tasks/segmentation/unet_rules.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "engine/tensor/random.h"

namespace traind {
namespace {

using ::testing::ElementsAre;
using Rows = std::vector<Extent>;

// Scans of one length, in slices of these thicknesses.
DatasetFingerprint scans(int64_t rows, int64_t columns, double pixel, double length,
                         const std::vector<double>& slices) {
  DatasetFingerprint data;
  for (const double slice : slices) {
    data.cases.push_back({{std::llround(length / slice), rows, columns}, {slice, pixel, pixel}});
  }
  return data;
}

// The expected values are those of nnU-Net 2.8's planner.
TEST(UnetRules, ThickSlicesGetTheTenthPercentile) {
  const DatasetFingerprint cardiac = scans(256, 216, 1.56, 90, {5, 5, 7, 10, 10, 10, 10, 10, 10, 10, 10});
  const auto [spacing, thick_axis] = target_spacing(cardiac);
  EXPECT_THAT(spacing, ElementsAre(5, 1.56, 1.56));
  EXPECT_EQ(thick_axis, 0);

  const Extent patch = patch_ladder(median_extent(cardiac, spacing)).back();
  EXPECT_THAT(patch, ElementsAre(20, 256, 224));
  const Rows strides = strides_for(patch, spacing);
  EXPECT_EQ(strides, (Rows{{1, 1, 1}, {1, 2, 2}, {2, 2, 2}, {2, 2, 2}, {1, 2, 2}, {1, 2, 2}}));
  EXPECT_EQ(kernels_for(patch, spacing, strides),
            (Rows{{1, 3, 3}, {3, 3, 3}, {3, 3, 3}, {3, 3, 3}, {3, 3, 3}, {3, 3, 3}}));
}

TEST(UnetRules, SmallVolumesAreTakenWhole) {
  const Extent patch = patch_ladder({36, 50, 35}).back();
  EXPECT_THAT(patch, ElementsAre(40, 56, 40));
  EXPECT_EQ(strides_for(patch, {1, 1, 1}), (Rows{{1, 1, 1}, {2, 2, 2}, {2, 2, 2}, {2, 2, 2}}));
}

TEST(UnetRules, PatchesNestAndDivideByTheirStrides) {
  Random random({18});
  for (int trial = 0; trial < 300; ++trial) {
    Extent median{};
    Spacing spacing{};
    for (int axis = 0; axis < 3; ++axis) {
      median[axis] = std::llround(std::exp(random.uniform(0, 7)));
      spacing[axis] = std::exp(random.uniform(-1, 2));
    }
    Extent before{1, 1, 1};
    for (const Extent& patch : patch_ladder(median)) {
      Extent coarsest = patch;
      for (int axis = 0; axis < 3; ++axis) {
        ASSERT_GE(patch[axis], before[axis]);
        for (const Extent& stride : strides_for(patch, spacing)) {
          ASSERT_EQ(coarsest[axis] % stride[axis], 0);
          coarsest[axis] /= stride[axis];
        }
        ASSERT_GE(coarsest[axis], std::min<int64_t>(patch[axis], 4));
        ASSERT_EQ(patch[axis] == 1, median[axis] == 1);
      }
      before = patch;
    }
  }
}

}  // namespace
}  // namespace traind
