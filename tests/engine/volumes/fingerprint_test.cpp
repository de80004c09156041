#include <cmath>

#include "base/environment.h"
#include "engine/data/volumes/dataset_fingerprint.h"
#include "engine/data/volumes/sidedness.h"
#include "tests/engine/volumes/files.h"

namespace traind {
namespace {

namespace fs = std::filesystem;
using testing::DoubleEq;
using testing::Each;
using testing::ElementsAre;

bool within(int64_t x, int64_t first, int64_t end) { return x >= first && x < end; }

class Fingerprinting : public VolumeFolder {
 protected:
  DatasetFingerprint fingerprint(const Preprocessing& preprocessing = {.orientation = "RAS"}) const {
    return take_fingerprint(*open(preprocessing));
  }

  // Of cases whose labels are `labels_of(number)`, each stored in another orientation.
  std::array<bool, 3> sides_of(int cases, const Extent& extent, const std::function<Voxels(int)>& labels_of) const {
    fs::remove_all(data);
    for (int number = 0; number < cases; ++number) {
      const std::string name = fmt::format("{}.nii", number);
      write_file(data / "imagesTr" / name, nifti_file(extent, {nothing}));
      write_file(data / "labelsTr" / name,
                 nifti_file_as(all_orientations()[11 * number % 48], extent, labels_of(number)));
    }
    return fingerprint().is_sided;
  }
};

TEST_F(Fingerprinting, GridsAndIntensitiesAreTheSameInAnyStoredOrientation) {
  const Extent extent{10, 12, 14};
  const Spacing spacing{0.5, 2, 3};
  const Voxels labels = [](auto d, auto h, auto w) { return within(d, 1, 4) && within(h, 2, 7) && w > 9 ? 5 : 0; };
  for (size_t i = 0; i < 48; i += 5) {
    write_file(data / "imagesTr/a.nii", nifti_file_as(all_orientations()[i], extent, ramp, spacing));
    write_file(data / "labelsTr/a.nii", nifti_file_as(all_orientations()[7 * i % 48], extent, labels, spacing));
    const DatasetFingerprint found =
        fingerprint({.orientation = "RAS", .spacing = {{1, 1, 1}}, .clip = {Bounds{0, 1}}});
    ASSERT_EQ(found.cases.size(), 1);
    EXPECT_EQ(found.cases[0].extent, extent);
    EXPECT_EQ(found.cases[0].spacing, spacing);
    EXPECT_THAT(found.thickness, ElementsAre(DoubleEq(1.5), DoubleEq(10), DoubleEq(12)));
    ASSERT_EQ(found.channels.size(), 1);
    const Intensities& values = found.channels[0];
    // A run of n whole numbers has the variance (n * n - 1) / 12.
    EXPECT_NEAR(values.mean, ramp(4.5, 5.5, 6.5), 1e-6);
    EXPECT_NEAR(values.deviation, std::sqrt((1e8 * 99 + 1e4 * 143 + 195) / 12), 1e-6);
    EXPECT_EQ(values.foreground_low, ramp(1, 2, 10));
    EXPECT_EQ(values.foreground_high, ramp(3, 6, 13));
    EXPECT_NEAR(values.foreground_mean, ramp(2, 4, 11.5), 1e-6);
    EXPECT_NEAR(values.foreground_deviation, std::sqrt((1e8 * 8 + 1e4 * 24 + 15) / 12), 1e-6);
  }
}

TEST_F(Fingerprinting, ALargeSetIsSampledAndRememberedUntilItChanges) {
  // Each of its 256 planes is constant, which makes it quick to write.
  const auto write = [&](const char* path, const std::function<float(int)>& value_of) {
    std::string file = nifti_file({128, 128, 1}, {nothing}).substr(0, 352);
    put<int16_t>(file, kDim + 6, 256);
    for (int w = 0; w < 256; ++w) {
      const std::vector<float> plane(128 * 128, value_of(w));
      file.append(reinterpret_cast<const char*>(plane.data()), plane.size() * sizeof(float));
    }
    write_file(data / path, file);
  };
  write("imagesTr/a.nii", [](int w) { return w; });
  write("labelsTr/a.nii", [](int w) { return w < 100; });
  const Intensities first = fingerprint().channels.at(0);
  EXPECT_THAT((std::array{first.foreground_low, first.foreground_high}), ElementsAre(0, 99));
  EXPECT_NEAR(first.foreground_mean, 49.5, 0.3);

  const auto set = open({.orientation = "RAS"});
  write("imagesTr/a.nii", [](int w) { return w + 1000; });
  EXPECT_EQ(take_fingerprint(*set).channels.at(0).foreground_mean, first.foreground_mean);
  EXPECT_EQ(fingerprint().channels.at(0).foreground_low, 1000);
}

TEST_F(Fingerprinting, ConstantsHolesAndDamageGiveUsableNumbers) {
  const Extent extent{8, 8, 8};
  const auto half = [](auto d, auto, auto) { return d < 4 ? 1 : 0; };
  const Voxels holed = [](auto d, auto h, auto) { return h == 0 ? NAN : (d < 4 ? 5.0F : 1.0F); };
  write_file(data / "imagesTr/a.nii", nifti_file(extent, {holed, nothing}));
  write_file(data / "imagesTr/b.nii", nifti_file(extent, {ramp, ramp}));
  for (const char* name : {"labelsTr/a.nii", "labelsTr/b.nii"}) write_file(data / name, nifti_file(extent, {half}));
  const auto set = open();
  fs::resize_file(data / "imagesTr/b.nii", 400);
  const auto numbers_of = [](const Intensities& one) {
    return std::array{one.foreground_low, one.foreground_high, one.foreground_mean, one.foreground_deviation};
  };
  const DatasetFingerprint found = take_fingerprint(*set);
  EXPECT_THAT(numbers_of(found.channels.at(0)), ElementsAre(1, 5, 3, 2));
  EXPECT_THAT(numbers_of(found.channels.at(1)), ElementsAre(0, 1, 0, 1));
}

TEST_F(Fingerprinting, HounsfieldUnitsAreToldByTheirNameOrByAirAndTissue) {
  Random random({1});
  const Voxels scan = [&](auto d, auto, auto) { return (d < 6 ? -1000 : 40) + 30 * random.normal(); };
  const Voxels phase = [&](auto...) { return random.uniform(-1100, 1100); };
  const Voxels magnitude = [&](auto d, auto, auto) { return d < 6 ? 0 : random.uniform(0, 1000); };
  write_file(data / "imagesTr/a.nii", nifti_file({12, 12, 12}, {scan, phase, magnitude}));
  write_file(data / "labelsTr/a.nii", nifti_file({12, 12, 12}, {stripes}));
  const auto are_ct = [&] {
    std::vector<bool> found;
    for (const Intensities& channel : fingerprint().channels) found.push_back(channel.is_ct);
    return found;
  };
  EXPECT_THAT(are_ct(), ElementsAre(true, false, false));
  write_file(data / "dataset.json", R"({"channel_names": {"0": "zscore", "1": "SPECT", "2": "CT"}})");
  EXPECT_THAT(are_ct(), ElementsAre(false, false, true));
}

TEST_F(Fingerprinting, APairOfOrgansIsSidedAlongItsOwnAxis) {
  const auto pair = [](int left, int right) {
    return [=](int) -> Voxels {
      return [=](auto d, auto h, auto w) {
        if (!within(h, 3, 7) || !within(w, 2, 6)) return 0;
        return within(d, 2, 6) ? left : (within(d, 14, 18) ? right : 0);
      };
    };
  };
  EXPECT_THAT(sides_of(6, {20, 10, 8}, pair(1, 2)), ElementsAre(true, false, false));
  EXPECT_THAT(sides_of(6, {20, 10, 8}, pair(1, 0)), ElementsAre(true, false, false));
  EXPECT_THAT(sides_of(6, {20, 10, 8}, pair(1, 1)), Each(false));
  write_file(data / "dataset.json", R"({"labels": {"background": 0, "kidney_L": 1}})");
  EXPECT_THAT(fingerprint().is_sided, Each(true));
  EXPECT_THAT(sides_of(6, {20, 10, 8}, pair(0, 0)), Each(true));
}

TEST_F(Fingerprinting, APairAnywhereIsSidedEvenIfNoLineMeetsBoth) {
  const auto diagonal = [](int number) -> Voxels {
    return [=](auto d, auto h, auto) {
      if (within(h - 4 * number, 0, 2) && d == number % 2) return 1;
      return within(h - 4 * number, 2, 4) && d == 1 - number % 2 ? 2 : 0;
    };
  };
  EXPECT_THAT(sides_of(8, {2, 32, 3}, diagonal), ElementsAre(false, true, false));
}

TEST_F(Fingerprinting, ScatteredObjectsOfTwoPartsAreSidedUnlessTheyFaceBothWays) {
  for (const int gap : {0, 2}) {
    for (const bool face_both_ways : {false, true}) {
      const auto scattered = [=](uint64_t number) -> Voxels {
        return [=](uint64_t d, auto, uint64_t w) {
          Random cell({number, d / 4, w / 16});
          const int64_t along = w % 16 - cell.below(5);
          const int first = face_both_ways ? 1 + cell.below(2) : 1;
          if (d % 4 == 0) return 0;
          return within(along, 0, 2) ? first : (within(along - gap, 2, 4) ? 3 - first : 0);
        };
      };
      EXPECT_THAT(sides_of(3, {48, 1, 256}, scattered), ElementsAre(false, false, !face_both_ways)) << gap;
    }
  }
}

TEST_F(Fingerprinting, AClassThatTheSampleLacksLeavesAllAxesSided) {
  const auto first_is_special = [](int number) -> Voxels { return [=](auto...) { return number == 0 ? 2 : 1; }; };
  EXPECT_THAT(sides_of(4, {2, 2, 2}, first_is_special), Each(false));
  EXPECT_THAT(sides_of(520, {2, 2, 2}, first_is_special), Each(true));
}

TEST_F(Fingerprinting, TheHippocampusIsSidedFromFrontToBackWithoutItsNames) {
  const fs::path shared = fs::path(environment_variable("TRAIND_SHARED")) / "data/volumes";
  if (!fs::exists(shared)) GTEST_SKIP() << "needs data/volumes in $TRAIND_SHARED";
  fs::create_directory(data);
  for (const char* folder : {"imagesTr", "labelsTr"}) fs::create_directory_symlink(shared / folder, data / folder);
  const DatasetFingerprint found = take_fingerprint(*open_volumes(DataRoots({data, shared}), data, {}));
  EXPECT_EQ(found.cases.size(), 60);
  EXPECT_TRUE(found.is_sided[1]);
  EXPECT_FALSE(found.channels.at(0).is_ct);
}

TEST_F(Fingerprinting, TheNervesHaveNoSides) {
  const fs::path nerves = fs::path(environment_variable("TRAIND_SHARED")) / "data/nerves/train";
  if (!fs::exists(nerves)) GTEST_SKIP() << "needs data/nerves in $TRAIND_SHARED";
  const LabelMap labels{.classes = {{"background", {0}}, {"myelin", {127, 128, 130}}, {"axon", {255, 233}}}};
  const DatasetFingerprint found = take_fingerprint(*open_masks(DataRoots({nerves}), nerves, {.labels = labels}));
  EXPECT_THAT(found.is_sided, Each(false));
  EXPECT_EQ(found.cases.at(0).extent[1], 1);
  EXPECT_LT(found.channels.at(0).foreground_high, 1.001);
}

TEST(SideNames, AreWordsOrStems) {
  for (const char* name : {"Left kidney", "rightlung", "KidneyL", "Parotid_R", "L-Hippocampus", "Anterior", "LV",
                           "upperJaw", "Niere links", "左肾"}) {
    EXPECT_TRUE(names_a_side(name)) << name;
  }
  for (const char* name : {"background", "liver", "Tumor", "myelin", "axon", "1", ""}) {
    EXPECT_FALSE(names_a_side(name)) << name;
  }
}

}  // namespace
}  // namespace traind
