#include "engine/data/volumes/volume_set.h"

#include <atomic>
#include <cmath>
#include <csignal>
#include <future>
#include <set>

#include "base/cache_hold.h"
#include "base/cache_usage.h"
#include "engine/data/cache_entry.h"
#include "engine/data/loader.h"
#include "tests/engine/volumes/files.h"

namespace traind {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr Extent kSmall{4, 5, 6};

struct Cut {
  std::vector<float> image;
  std::vector<uint8_t> labels;
  std::optional<SkippedFile> damage;
};

Transform cut(const Extent& size, int64_t channels = 1) {
  return {.height = size[1], .width = size[2], .channels = channels, .depth = size[0]};
}

Cut sample_of(const VolumeSet& set, const Transform& transform, uint64_t seed = 0, int64_t index = 0) {
  Cut sample{std::vector<float>(transform.elements()), std::vector<uint8_t>(transform.extents().count())};
  Random random({seed});
  sample.damage = set.reader(transform)->read(
      index, random,
      Sample().add(fields::kImage, std::span(sample.image)).add(fields::kMask, std::span(sample.labels)));
  return sample;
}

template <typename T = float>
std::vector<T> grid_of(const Extent& extent, const Voxels& field) {
  std::vector<T> values(voxels_in(extent));
  for (int64_t i = 0; i < voxels_in(extent); ++i) {
    values[i] = field(i / extent[2] / extent[1], i / extent[2] % extent[1], i % extent[2]);
  }
  return values;
}

// Where `ramp` has this value.
Extent position_of(float value) {
  const auto whole = static_cast<int64_t>(value);
  return {whole / 10000, whole / 100 % 100, whole % 100};
}

class Volumes : public VolumeFolder {
 protected:
  void add_kits(const std::string& name, bool labelled) const {
    write_gzipped(data / name / "imaging.nii.gz", nifti_file(kSmall, {ramp}));
    if (labelled) write_gzipped(data / name / "segmentation.nii.gz", nifti_file(kSmall, {stripes}));
  }
  int64_t cached_files() const { return std::distance(fs::directory_iterator(cache.volumes()), {}); }
};

TEST_F(Volumes, DecathlonFolder) {
  add_case("b", kSmall, ramp, stripes);
  add_case("a", kSmall, ramp, nothing);
  write_file(data / "imagesTr/._a.nii.gz", "a resource fork");
  write_file(data / "imagesTr/notes.txt", "");
  EXPECT_EQ(open()->info().outputs, 3);
  for (const char* labels : {R"({"0": "air", "1": "liver", "2": "cyst"})", R"({"air": 0, "liver": 1, "cyst": 2})"}) {
    write_file(data / "dataset.json", fmt::format("\xEF\xBB\xBF{{\"labels\": {}}}\r\n", labels));
    EXPECT_THAT(open()->info().classes, ElementsAre("air", "liver", "cyst"));
  }
  const auto set = open();
  EXPECT_EQ(set->info().samples, 2);
  EXPECT_EQ(set->info().outputs, 3);
  EXPECT_THAT(set->info().warnings, ElementsAre());
  EXPECT_EQ(set->name(0), "a");
  EXPECT_EQ(set->find("b.nii.gz"), 1);
  EXPECT_EQ(set->find("c"), std::nullopt);
  EXPECT_FALSE(fs::exists(cache.root));
}

TEST_F(Volumes, KitsTestCasesAreLeftOutButGapsAreRefused) {
  for (int i = 0; i < 5; ++i) add_kits(fmt::format("case_{:05}", i), i < 3);
  EXPECT_EQ(open()->info().samples, 3);
  EXPECT_EQ(open()->find("00002"), 2);
  EXPECT_THAT(open()->info().warnings, ElementsAre(HasSubstr("left out 2 of 5 cases, from case_00003 on")));
  fs::remove(data / "case_00001/segmentation.nii.gz");
  EXPECT_THAT(refusal(), HasSubstr("case_00001 has no labels"));
  fs::remove(data / "case_00000/imaging.nii.gz");
  EXPECT_THAT(refusal(), HasSubstr("case_00000 has labels but no imaging.nii.gz"));
}

TEST_F(Volumes, ArraysAreUsedAsTheyAreInEitherOrder) {
  write_file(data / "case_00000_x.npy", npy_volume(kSmall, ramp));
  EXPECT_THAT(refusal(), HasSubstr("case_00000_y.npy is missing"));
  write_file(data / "case_00000_y.npy", npy_volume(kSmall, stripes, /*fortran=*/true));
  const Cut sample = sample_of(*prepared({}), cut(kSmall));
  EXPECT_EQ(sample.image, grid_of(kSmall, ramp));
  EXPECT_EQ(sample.labels, grid_of<uint8_t>(kSmall, stripes));
}

TEST_F(Volumes, RefusesWhatAScanCanTell) {
  fs::create_directories(data / "imagesTr");
  EXPECT_THAT(refusal(), HasSubstr("found 0 cases in " + data.string()));
  add_case("a", kSmall, ramp, stripes);
  write_file(data / "imagesTr/b.nii", nifti_file(kSmall, {ramp}));
  EXPECT_THAT(refusal(), AllOf(HasSubstr("labelsTr/b.nii is missing"), HasSubstr("found 2 images, and labels for 1")));

  const auto refusal_of_labels = [&](const Extent& extent, const std::vector<Voxels>& channels) {
    write_file(data / "labelsTr/b.nii", nifti_file(extent, channels));
    return refusal();
  };
  const auto all = [](float label) { return [=](auto...) { return label; }; };
  EXPECT_THAT(refusal_of_labels({6, 5, 4}, {nothing}), AllOf(HasSubstr("4 x 5 x 6"), HasSubstr("6 x 5 x 4")));
  EXPECT_THAT(refusal_of_labels(kSmall, {nothing, nothing}), HasSubstr("labels must have one"));
  EXPECT_THAT(refusal_of_labels(kSmall, {all(-1)}), HasSubstr("b.nii has the label -1, out of the range"));
  EXPECT_THAT(refusal_of_labels(kSmall, {all(65536)}), HasSubstr("b.nii has the label 65536, out of the range"));
  EXPECT_THAT(refusal_of_labels(kSmall, {all(0.5)}), HasSubstr("0.5, which is no whole number"));
  write_file(data / "dataset.json", R"({"labels": {"0": "a", "1": "b", "2": "c"}})");
  EXPECT_THAT(refusal_of_labels(kSmall, {all(3)}), HasSubstr("b.nii has the label 3, out of the range 0 to 2"));
  write_file(data / "dataset.json", R"({"labels": {"background": 0, "liver": 1, "ignore": 2}})");
  EXPECT_THAT(refusal(), HasSubstr("b.nii has the label 3, out of the range 0 to 1"));
  write_file(data / "dataset.json", "{\n\"labels\": ");
  EXPECT_THAT(refusal(), AllOf(HasSubstr("dataset.json is not valid JSON"), HasSubstr("line 2")));
  fs::remove(data / "dataset.json");

  EXPECT_THAT(refusal({.spacing = Spacing{1e-3, 1e-3, 1e-3}}), HasSubstr("4000 x 5000 x 6000 voxels, and the limit"));
  EXPECT_THAT(refusal({.mean = {1}}), HasSubstr("both data.mean and data.std"));
  EXPECT_THAT(refusal({.mean = {1, 2}, .deviation = {1}}), HasSubstr("data.mean has 2 values"));
  write_file(data / "imagesTr/b.nii", nifti_file(kSmall, {ramp, ramp}));
  EXPECT_THAT(refusal(), HasSubstr("b.nii has 2 channels"));
}

TEST_F(Volumes, WarnsOfWhatLooksWrong) {
  add_case("a", kSmall, ramp, nothing);
  EXPECT_THAT(open()->info().warnings, ElementsAre(HasSubstr("has any foreground")));
  EXPECT_THAT(error_of([&] { open_volumes(DataRoots({data}), data, {.needs_foreground = true}); }),
              HasSubstr("data has no foreground"));
  write_gzipped(data / "labelsTr/a.nii.gz", nifti_file(kSmall, {stripes}));
  write_gzipped(data / "labelsTr/b.nii.gz", nifti_file(kSmall, {nothing}));
  EXPECT_THAT(open()->info().warnings, ElementsAre(HasSubstr("1 label files that have no image")));
}

TEST_F(Volumes, EachValueThatTheMasksHoldIsAClass) {
  const std::array<float, 3> values{0, 4, 600};
  add_case("a", kSmall, ramp, [&](auto d, auto h, auto w) { return values[stripes(d, h, w)]; });
  const auto set = prepared();
  EXPECT_THAT(set->info().label_values, ElementsAre(0, 4, 600));
  EXPECT_THAT(set->info().classes, ElementsAre("0", "4", "600"));
  EXPECT_EQ(sample_of(*set, cut(kSmall)).labels, grid_of<uint8_t>(kSmall, stripes));

  add_case("a", kSmall, ramp, [](auto...) { return 4; });
  const auto first_class = [&](VolumeOptions options) {
    options.cache = cache;
    const auto other = open_volumes(DataRoots({data}), data, options);
    other->prepare();
    return sample_of(*other, cut(kSmall)).labels[0];
  };
  EXPECT_EQ(first_class({}), 1);
  EXPECT_EQ(first_class({.label_values = {0, 1, 4}}), 2);
  EXPECT_EQ(first_class({.classes = 5}), 4);
  EXPECT_THAT(error_of([&] { first_class({.classes = 3}); }), HasSubstr("data.label_values"));
  EXPECT_THAT(error_of([&] { first_class({.label_values = {0, 1}}); }), HasSubstr("a.nii.gz has the label 4"));

  write_file(data / "dataset.json", R"({"labels": {"liver": 1, "cyst": 4}})");
  EXPECT_THAT(open()->info().classes, ElementsAre("background", "liver", "cyst"));
  EXPECT_THAT(error_of([&] { first_class({.label_values = {0, 1, 4}, .class_names = {"air", "cyst", "liver"}}); }),
              HasSubstr(R"(gives "liver" the label 1, and in the job's training set it is 4)"));
}

TEST_F(Volumes, LabelsMergeValuesAndNnunetsIgnoreIsNoClass) {
  add_case("a", kSmall, ramp, stripes);
  const auto classes_with = [&](const LabelMap& labels) {
    const auto set = open_volumes(DataRoots({data}), data, {.cache = cache, .labels = labels});
    set->prepare();
    return sample_of(*set, cut(kSmall)).labels;
  };
  const auto as = [](std::array<float, 3> classes) {
    return grid_of<uint8_t>(kSmall, [=](auto d, auto h, auto w) { return classes[stripes(d, h, w)]; });
  };
  EXPECT_EQ(classes_with({.classes = {{"tumour", {2, 1}}}}), as({0, 1, 1}));
  EXPECT_EQ(classes_with({.ignored = {1}}), as({0, kIgnoredClass, 1}));
  write_file(data / "dataset.json", R"({"labels": {"background": 0, "liver": 1, "ignore": 2}})");
  EXPECT_EQ(classes_with({}), as({0, 1, kIgnoredClass}));
  EXPECT_THAT(open()->info().classes, ElementsAre("background", "liver"));
}

TEST_F(Volumes, EveryOrderOfTheVoxelsGivesTheSameBits) {
  const Spacing spacing{1, 2, 3};
  const Preprocessing preprocessing{.orientation = "RAS", .spacing = Spacing{2, 1, 2}};
  const std::vector<std::string> all = all_orientations();
  for (size_t i = 0; i < all.size(); ++i) {
    const std::string name = fmt::format("{:02}.nii", i);
    write_file(data / "imagesTr" / name, nifti_file_as(all[i], kSmall, ramp, spacing));
    write_file(data / "labelsTr" / name, nifti_file_as(all[i * 7 % all.size()], kSmall, stripes, spacing));
  }
  const auto unresampled = prepared({.orientation = "RAS", .mean = {0}, .deviation = {1}});
  const auto resampled = prepared(preprocessing);
  const Cut expected = sample_of(*resampled, cut({2, 10, 9}));
  for (int64_t i = 0; i < std::ssize(all); ++i) {
    SCOPED_TRACE(all[i]);
    EXPECT_EQ(sample_of(*unresampled, cut(kSmall), 0, i).image, grid_of(kSmall, ramp));
    EXPECT_EQ(sample_of(*unresampled, cut(kSmall), 0, i).labels, grid_of<uint8_t>(kSmall, stripes));
    EXPECT_EQ(sample_of(*resampled, cut({2, 10, 9}), 0, i).image, expected.image);
    EXPECT_EQ(sample_of(*resampled, cut({2, 10, 9}), 0, i).labels, expected.labels);
  }
}

TEST_F(Volumes, TheCommonestOrientationKeepsItsAxes) {
  for (const auto& [name, orientation] : {std::pair("a.nii", "RAS"), {"b.nii", "IPL"}, {"c.nii", "IPL"}}) {
    write_file(data / "imagesTr" / name, nifti_file_as(orientation, kSmall, ramp));
    write_file(data / "labelsTr" / name, nifti_file_as(orientation, kSmall, stripes));
  }
  const auto set = open({.spacing = Spacing{2, 1, 1}});
  EXPECT_EQ(set->orientation(), "IPL");
  for (const int index : {0, 1}) EXPECT_THAT(set->label_layout(index).extent, ElementsAre(3, 5, 4));
  EXPECT_THAT(open({.orientation = "stored"})->label_layout(0).extent, ElementsAre(4, 5, 6));
}

TEST_F(Volumes, LabelsThatLieElsewhereAreRefusedUnlessTheyHaveNoPlace) {
  write_file(data / "imagesTr/a.nii", nifti_file_as("LPS", kSmall, ramp, {2, 2, 2}));
  std::string shifted = nifti_file_as("LPS", kSmall, stripes, {2, 2, 2});
  put<float>(shifted, kSform + 12, 8);
  write_file(data / "labelsTr/a.nii", shifted);
  EXPECT_THAT(refusal(), AllOf(HasSubstr("labelsTr/a.nii lies elsewhere"), HasSubstr("data.orientation")));
  EXPECT_THAT(open({.orientation = "stored"})->info().warnings, ElementsAre(HasSubstr("another affine")));

  write_file(data / "labelsTr/a.nii", nifti_file(kSmall, {stripes}));  // As saved with numpy.eye(4).
  EXPECT_EQ(sample_of(*prepared(), cut(kSmall)).labels, grid_of<uint8_t>(kSmall, stripes));
}

TEST_F(Volumes, AFileForEachChannel) {
  for (const char* name : {"a", "b_0007"}) {
    write_file(data / "imagesTr" / fmt::format("{}_0000.nii", name), nifti_file(kSmall, {ramp}));
    write_file(data / "imagesTr" / fmt::format("{}_0001.nii", name), nifti_file_as("SLA", kSmall, stripes));
    write_file(data / "labelsTr" / fmt::format("{}.nii", name), nifti_file(kSmall, {stripes}));
  }
  const auto set = prepared();
  EXPECT_EQ(set->info().samples, 2);
  EXPECT_EQ(set->find("b_0007_0000.nii"), 1);
  const Voxels both = [](auto d, auto h, auto w) {
    const auto column = w / 2;
    return w % 2 == 0 ? ramp(d, h, column) : stripes(d, h, column);
  };
  EXPECT_EQ(sample_of(*set, cut(kSmall, 2)).image, grid_of({4, 5, 12}, both));
  fs::remove(data / "imagesTr/b_0007_0001.nii");
  EXPECT_THAT(refusal(), HasSubstr("b_0007_0000.nii has 1 channels"));
  fs::remove(data / "imagesTr/a_0000.nii");
  EXPECT_THAT(refusal(), HasSubstr("whose channel 0000 is missing"));
}

TEST_F(Volumes, EveryFileStaysWithinTheRoots) {
  add_case("a", kSmall, ramp, stripes);
  const auto set = open();
  fs::rename(data / "imagesTr/a.nii.gz", scratch.path / "a.nii.gz");
  fs::create_symlink(scratch.path / "a.nii.gz", data / "imagesTr/a.nii.gz");
  EXPECT_THAT(refusal(), HasSubstr("outside the data roots"));
  EXPECT_THAT(error_of([&] { set->prepare(); }), HasSubstr("outside the data roots"));
}

TEST_F(Volumes, DamagedCasesAreNamedAndSkipped) {
  for (const char* name : {"a", "b", "c"}) add_case(name, {40, 40, 40}, ramp, nothing);
  write_file(data / "imagesTr/a.nii.gz", "");
  fs::resize_file(data / "imagesTr/b.nii.gz", fs::file_size(data / "imagesTr/b.nii.gz") - 100);
  const auto set = prepared();
  ASSERT_EQ(set->info().skipped.size(), 1);
  EXPECT_EQ(set->info().skipped[0].reason, "it is empty");
  const std::optional<SkippedFile> damage = sample_of(*set, cut(kSmall)).damage;
  ASSERT_TRUE(damage);
  EXPECT_EQ(damage->path, data / "imagesTr/b.nii.gz");
  EXPECT_EQ(damage->reason, "it is truncated");
  EXPECT_FALSE(sample_of(*set, cut(kSmall), 0, 1).damage);
}

TEST_F(Volumes, EarlierCasesKeepTheirNumbersWhicheverFilesAreGone) {
  const std::vector<std::string> names{"a", "b", "c", "d", "e", "f"};
  for (const std::string& name : names) {
    write_file(data / "imagesTr" / (name + "_0000.nii"), nifti_file(kSmall, {ramp}));
    write_file(data / "imagesTr" / (name + "_0001.nii"), nifti_file(kSmall, {ramp}));
    write_file(data / "labelsTr" / (name + ".nii"), nifti_file(kSmall, {stripes}));
  }
  const auto running = prepared();
  for (const char* file : {"imagesTr/a_0000.nii", "imagesTr/b_0001.nii", "labelsTr/c.nii"}) fs::remove(data / file);
  write_file(data / "labelsTr/e.nii", "");
  const auto list = [&](const auto& take) { std::ranges::for_each(names, take); };
  const auto resumed = open_volumes(DataRoots({data}), data, {.cache = cache, .for_each_earlier_name = list});
  resumed->prepare();
  ASSERT_EQ(resumed->info().samples, 6);
  EXPECT_EQ(resumed->info().skipped.size(), 4);
  EXPECT_THAT(resumed->info().warnings, ElementsAre());
  for (const int index : {0, 1, 2}) {
    EXPECT_EQ(running->check(index).value().path, data / names[index]);
    EXPECT_EQ(resumed->check(index).value().path, data / names[index]);
    EXPECT_EQ(resumed->fingerprints().get(index).stamp, Stamp());
  }
  EXPECT_EQ(resumed->check(4).value().reason, "it is empty");
  EXPECT_EQ(resumed->find("f"), 5);
  EXPECT_EQ(sample_of(*resumed, cut(kSmall, 2), 0, 5).labels, grid_of<uint8_t>(kSmall, stripes));
}

TEST_F(Volumes, NoCaseIsSkippedWhileTheSetIsAway) {
  add_case("a", kSmall, ramp, stripes);
  const auto set = prepared();
  for (const fs::path& folder : {data, data / "imagesTr", data / "labelsTr"}) {
    fs::rename(folder, scratch.path / "away");
    EXPECT_THAT(error_of([&] { set->check(0); }), HasSubstr("is out of reach"));
    fs::rename(scratch.path / "away", folder);
    EXPECT_FALSE(set->check(0));
  }
}

TEST_F(Volumes, ResamplingKeepsEachVoxelsPlaceInSpace) {
  const Extent from{6, 20, 9};
  const Extent to{15, 6, 12};
  add_case("a", from, ramp, stripes, {4, 0.36, 1.6});
  const auto set = prepared({.spacing = Spacing{1.6, 1.2, 1.2}, .mean = {0}, .deviation = {1}});
  ASSERT_EQ(set->label_layout(0).extent, to);
  const auto centre = [&](int axis, int64_t i) { return (i + 0.5) * from[axis] / to[axis]; };
  const auto at = [&](int axis, int64_t i) { return std::clamp(centre(axis, i) - 0.5, 0.0, from[axis] - 1.0); };
  const Cut sample = sample_of(*set, cut(to));
  const Voxels image = [&](auto d, auto h, auto w) { return ramp(at(0, d), at(1, h), at(2, w)); };
  const Voxels labels = [&](auto d, auto h, auto w) { return stripes(centre(0, d), centre(1, h), centre(2, w)); };
  EXPECT_THAT(sample.image, testing::Pointwise(testing::FloatNear(0.02), grid_of(to, image)));
  EXPECT_EQ(sample.labels, grid_of<uint8_t>(to, labels));
}

TEST_F(Volumes, ClipsStandardisesAndFillsHolesAndPadding) {
  const std::vector<float> values{-1000, NAN, 20, 1000};
  const std::vector<float> labels{0, NAN, 1.004, 1.999};
  add_case(
      "a", {1, 1, 4}, [&](auto, auto, auto w) { return values[w]; }, [&](auto, auto, auto w) { return labels[w]; });
  const Cut sample = sample_of(*prepared({.clip = {{-10, 30}}, .mean = {10}, .deviation = {4}}), cut({1, 1, 6}));
  EXPECT_THAT(sample.image, ElementsAre(-5, -5, -5, 2.5, 5, -5));
  EXPECT_THAT(sample.labels, ElementsAre(0, 0, 0, 1, 2, 0));
}

TEST_F(Volumes, EachChannelIsStandardisedByItselfWithoutItsHoles) {
  add_case("a", {1, 1, 3}, ramp, nothing);
  const std::vector<float> values{1e6, NAN, 1e6 + 4};
  write_gzipped(data / "imagesTr/a.nii.gz",
                nifti_file({1, 1, 3}, {[&](auto, auto, auto w) { return values[w]; }, [](auto...) { return 7; }}));
  EXPECT_THAT(sample_of(*prepared({}), cut({1, 1, 3}, 2)).image, ElementsAre(-1, 0, 0, 0, 1, 0));
  EXPECT_THAT(sample_of(*prepared({.spacing = Spacing{1, 1, 0.5}}), cut({1, 1, 6}, 2)).image,
              ElementsAre(-1, 0, -1, 0, 0, 0, 0, 0, 1, 0, 1, 0));
}

TEST_F(Volumes, PatchesAreBoxesFromAnywhereWithTheirLabels) {
  const Extent size{97, 95, 18};  // Several reads a plane, and several groups of planes.
  add_case("a", {99, 96, 20}, ramp, stripes);
  const auto set = prepared();
  std::array<std::set<int64_t>, 3> starts;
  for (uint64_t seed = 0; seed < 12; ++seed) {
    const Cut sample = sample_of(*set, cut(size), seed);
    const Extent start = position_of(sample.image[0]);
    for (int axis = 0; axis < 3; ++axis) starts[axis].insert(start[axis]);
    const auto moved = [&](auto field) {
      return [=](auto d, auto h, auto w) { return field(d + start[0], h + start[1], w + start[2]); };
    };
    if (seed > 1) continue;
    EXPECT_TRUE(sample.image == grid_of(size, moved(ramp)));
    EXPECT_TRUE(sample.labels == grid_of<uint8_t>(size, moved(stripes)));
  }
  EXPECT_THAT(starts, ElementsAre(ElementsAre(0, 1, 2), ElementsAre(0, 1), ElementsAre(0, 1, 2)));
}

TEST_F(Volumes, ForegroundPatchesAreCentredOnEachClassAlike) {
  add_case("a", {30, 32, 34}, ramp, [](auto d, auto h, auto w) {
    if (d == 20 && h == 10 && w == 25) return 2;
    return d > 1 && d < 5 && h > 20 && h < 30 && w > 1 && w < 9 ? 1 : 0;
  });
  add_case("b", kSmall, ramp, nothing);
  const auto set = prepared();
  Transform transform = cut({3, 3, 3});
  transform.foreground_probability = 0.4;
  std::array<int, 3> centres{};
  for (uint64_t seed = 0; seed < 1000; ++seed) ++centres[sample_of(*set, transform, seed).labels[13]];
  EXPECT_NEAR(centres[1], 200, 40);
  EXPECT_NEAR(centres[2], 200, 40);
  transform.foreground_probability = 1;
  EXPECT_THAT(sample_of(*set, transform, 0, 1).labels, Each(0));
}

TEST_F(Volumes, LabelsFlipWithTheImageAndIntensityVariesInATenth) {
  add_case("a", kSmall, ramp, stripes);
  const auto set = prepared();
  Transform flips = cut(kSmall);
  flips.flip = 1.0 / 3;
  Transform brightness = cut(kSmall);
  brightness.brightness = 0.3;
  Transform noise = cut(kSmall);
  noise.noise = 0.1;
  std::set<float> corners;
  int brightened = 0;
  int noisy = 0;
  for (uint64_t seed = 0; seed < 400; ++seed) {
    const Cut sample = sample_of(*set, flips, seed);
    corners.insert(sample.image[0]);
    const auto [d, h, w] = position_of(sample.image[7]);
    ASSERT_EQ(sample.labels[7], stripes(d, h, w));
    const float one = sample_of(*set, brightness, seed).image[1];
    const float zero = sample_of(*set, noise, seed).image[0];
    ASSERT_NEAR(one, 1, 0.3);
    ASSERT_NEAR(zero, 0, 0.4);
    brightened += one != 1;
    noisy += zero != 0;
  }
  EXPECT_EQ(corners.size(), 8);
  EXPECT_NEAR(brightened, 40, 18);
  EXPECT_NEAR(noisy, 40, 18);
}

TEST_F(Volumes, BatchesDoNotDependOnTheThreads) {
  for (const char* name : {"a", "b", "c"}) add_case(name, {9, 3, 8}, ramp, stripes);
  const Subset cases(prepared());
  LoaderOptions options{.transform = cut(kSmall), .batch = 3, .shuffle = true};
  options.transform.flip = options.transform.foreground_probability = 0.5;
  Loader one(cases, options);
  options.threads = 3;
  Loader three(cases, options);
  EXPECT_EQ(Loader::batch_schema(cases, options).fields.back().type, (TensorType{DType::kU8, {3, 4, 5, 6}}));
  for (int step = 0; step < 4; ++step) {
    const Batch& expected = one.next();
    const Batch& batch = three.next();
    EXPECT_TRUE(batch.tensors == expected.tensors);
  }
}

TEST_F(Volumes, TheCacheFollowsTheSourceAndTheSettings) {
  add_case("a", kSmall, ramp, stripes);
  const auto before = prepared();
  EXPECT_EQ(cached_files(), 3);
  prepared({});
  EXPECT_EQ(cached_files(), 3);
  EXPECT_EQ(sample_of(*prepared({.clip = {{0, 5}}, .mean = {0}, .deviation = {1}}), cut(kSmall)).image.back(), 5);
  EXPECT_EQ(cached_files(), 4);

  fs::permissions(data / "imagesTr/a.nii.gz", fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_EQ(sample_of(*before, cut(kSmall)).image, grid_of(kSmall, ramp));
  prepared();
  EXPECT_EQ(cached_files(), 4);

  const auto unprepared = open();
  write_gzipped(data / "imagesTr/a.nii.gz", nifti_file({4, 5, 7}, {ramp}));
  EXPECT_THAT(error_of([&] { unprepared->prepare(); }), HasSubstr("a.nii.gz has changed"));
}

TEST_F(Volumes, AnEditThatKeepsSizeAndTimeIsNoticed) {
  const Extent extent{128, 128, 256};  // Large enough for its hash and its labels to be remembered.
  const fs::path labels = data / "labelsTr/a.nii";
  write_file(data / "imagesTr/a.nii", nifti_file(extent, {nothing}));
  write_file(labels, nifti_file(extent, {[](auto...) { return 1; }}));
  const auto before = prepared();
  const auto time = fs::last_write_time(labels);
  write_file(labels, nifti_file(extent, {[](auto d, auto, auto) { return d < 127 ? 0 : 2; }}));
  fs::last_write_time(labels, time);
  const auto after = prepared();
  EXPECT_THAT(after->info().label_values, ElementsAre(0, 2));
  EXPECT_THAT(sample_of(*after, cut({1, 1, 1})).labels, ElementsAre(0));
  EXPECT_THAT(error_of([&] { sample_of(*before, cut(kSmall)); }), HasSubstr(R"("a" was edited)"));
}

TEST_F(Volumes, ACaseThatVanishesIsSkipped) {
  for (const char* name : {"a", "b"}) add_case(name, kSmall, ramp, stripes);
  const auto set = prepared();
  fs::remove(data / "labelsTr/a.nii.gz");
  const std::optional<SkippedFile> damage = sample_of(*set, cut(kSmall)).damage;
  ASSERT_TRUE(damage);
  EXPECT_EQ(damage->path, data / "a");
  EXPECT_FALSE(sample_of(*set, cut(kSmall), 0, 1).damage);
}

TEST_F(Volumes, EntriesOverTheLimitStayOnlyWhileASetNeedsThem) {
  const DataCache limited{scratch.path / "shared", 0};
  cache = limited;
  add_case("a", kSmall, ramp, stripes);
  auto set = prepared();
  EXPECT_EQ(measure_cache(cache)[CacheKind::kVolumes].bytes, set->cache_bytes());
  limited.trim();
  EXPECT_EQ(cached_files(), 3);
  set.reset();
  limited.trim();
  EXPECT_EQ(cached_files(), 0);
}

TEST_F(Volumes, ACacheEntryIsWrittenOnceAndWhole) {
  const std::string name = cache_entry_name("key", "image");
  const fs::path entry = cache.volumes() / name;
  const auto fill_once = [&](const auto& write) { CacheHold(cache, CacheKind::kVolumes).fill(name, 100, write); };
  const auto text = [](std::string_view chars) { return std::as_bytes(std::span(chars)); };
  const auto killed = [&](File& file) {
    file.write(text("the first half of something long"));
    std::raise(SIGKILL);
  };
  EXPECT_EXIT(fill_once(killed), testing::KilledBySignal(SIGKILL), "");
  EXPECT_FALSE(fs::exists(entry));

  std::atomic<int> writers = 0;
  const auto job = [&] {
    fill_once([&](File& file) {
      ++writers;
      file.write(text("whole"));
    });
    return File::open(entry, O_RDONLY).read_all();
  };
  std::array<std::future<std::string>, 6> jobs;
  for (auto& one : jobs) one = std::async(std::launch::async, job);
  for (auto& one : jobs) EXPECT_EQ(one.get(), "whole");
  EXPECT_EQ(writers, 1);
  EXPECT_EQ(cached_files(), 1);
}

}  // namespace
}  // namespace traind
