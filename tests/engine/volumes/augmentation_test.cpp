#include <cmath>
#include <numeric>
#include <set>

#include "engine/data/loader.h"
#include "engine/data/volumes/patch_filters.h"
#include "engine/data/volumes/warp_sampler.h"
#include "tests/engine/volumes/files.h"

namespace traind {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::FloatNear;
using testing::Pointwise;
using Point = std::array<double, 3>;

constexpr FreeAxes kAllFree{true, true, true};
constexpr PatchAugmentation kStrongest{.rotate = 180, .scale = {0.25, 4}, .elastic = 0.25};

float speckle(int64_t d, int64_t h, int64_t w) { return Random({static_cast<uint64_t>(ramp(d, h, w))}).uniform(); }

Extent voxel_at(int64_t offset, const Extent& size) {
  return {offset / size[2] / size[1], offset / size[2] % size[1], offset % size[2]};
}

// One that is rotated, scaled and deformed, as far as `augmentation` asks for each.
Warp full_warp(const PatchAugmentation& augmentation, const Extent& size, const FreeAxes& is_free, Random& random,
               const Spacing& spacing = {1, 1, 1}) {
  while (true) {
    const std::optional<Warp> warp = choose_warp(augmentation, size, is_free, spacing, random);
    if (!warp || (augmentation.elastic > 0 && warp->controls.empty())) continue;
    if (augmentation.rotate == 0 || warp->matrix[0][2] != 0 || warp->matrix[1][2] != 0 || warp->matrix[0][1] != 0) {
      return *warp;
    }
  }
}

// Cox and de Boor's recursion, on the knots 0, 1, 2 and so on.
double b_spline(int degree, double x) {
  if (degree == 0) return x >= 0 && x < 1 ? 1 : 0;
  return (x * b_spline(degree - 1, x) + (degree + 1 - x) * b_spline(degree - 1, x - 1)) / degree;
}

Point place_of(const Warp& warp, const Extent& start, const Extent& size, const Extent& voxel) {
  Point place{};
  std::array<std::vector<double>, 3> weights;
  for (int axis = 0; axis < 3; ++axis) {
    place[axis] = start[axis] + (size[axis] - 1) / 2.0;
    for (int i = 0; i < 3; ++i) place[axis] += warp.matrix[axis][i] * (voxel[i] - (size[i] - 1) / 2.0);
    const int64_t points = warp.control_points[axis];
    for (int64_t point = 0; point < points; ++point) {
      weights[axis].push_back(points == 1 ? 1
                                          : b_spline(3, (voxel[axis] + 0.5) / size[axis] * (points - 3) + 3 - point));
    }
  }
  for (size_t i = 0; i < warp.controls.size(); ++i) {
    const auto [d, h, w] = voxel_at(i / 3, warp.control_points);
    place[i % 3] += weights[0][d] * weights[1][h] * weights[2][w] * warp.controls[i];
  }
  return place;
}

float padded(const Voxels& field, const Extent& extent, const Extent& at) {
  for (int axis = 0; axis < 3; ++axis) {
    if (at[axis] < 0 || at[axis] >= extent[axis]) return 0;
  }
  return field(at[0], at[1], at[2]);
}

double interpolated(const Voxels& field, const Extent& extent, const Point& place) {
  double sum = 0;
  for (int corner = 0; corner < 8; ++corner) {
    Extent at{};
    double weight = 1;
    for (int axis = 0; axis < 3; ++axis) {
      at[axis] = static_cast<int64_t>(std::floor(place[axis])) + (corner >> axis & 1);
      weight *= 1 - std::abs(place[axis] - at[axis]);
    }
    sum += weight * padded(field, extent, at);
  }
  return sum;
}

class Augmentation : public VolumeFolder {
 protected:
  struct Cut {
    std::vector<float> image;
    std::vector<uint8_t> labels;
  };

  static Cut cut(const VolumeSet& set, const Transform& transform, uint64_t seed) {
    Cut cut{std::vector<float>(transform.elements()), std::vector<uint8_t>(transform.extents().count())};
    Random random({seed});
    set.reader(transform)->read(
        0, random, Sample().add(fields::kImage, std::span(cut.image)).add(fields::kMask, std::span(cut.labels)));
    return cut;
  }

  // Its channels are each voxel's place along D, H and W, counted from 1, and a 1 that padding lacks.
  std::shared_ptr<const VolumeSet> map_of(const Extent& extent, const Voxels& labels, const Spacing& spacing) const {
    const std::vector<Voxels> places{[](auto d, auto, auto) { return d + 1; }, [](auto, auto h, auto) { return h + 1; },
                                     [](auto, auto, auto w) { return w + 1; }, [](auto...) { return 1; }};
    write_file(data / "imagesTr/a.nii", nifti_file(extent, places, spacing));
    write_file(data / "labelsTr/a.nii", nifti_file(extent, {labels}, spacing));
    return prepared();
  }
};

TEST_F(Augmentation, WarpsEqualAPlainComputation) {
  const Extent extent{30, 26, 28};
  const std::vector<Voxels> channels{speckle, stripes};
  write_file(data / "imagesTr/a.nii", nifti_file(extent, channels));
  write_file(data / "labelsTr/a.nii", nifti_file(extent, {stripes}));
  const auto set = prepared();
  const PreparedCase source = set->open(0);
  Random random({1});
  std::vector<float> scratch;
  for (const auto& [size, is_free] : std::vector<std::pair<Extent, FreeAxes>>{{{9, 8, 7}, kAllFree},
                                                                              {{3, 12, 11}, {false, true, true}},
                                                                              {{16, 1, 19}, {true, false, true}},
                                                                              {{2, 1, 270}, {true, false, true}},
                                                                              {{11, 12, 3}, {true, true, false}}}) {
    WarpSampler sampler(size, 2);
    Cut cut{std::vector<float>(2 * voxels_in(size)), std::vector<uint8_t>(voxels_in(size))};
    for (int trial = 0; trial < 9; ++trial) {
      PatchAugmentation augmentation = kStrongest;
      augmentation.elastic = std::array{0.0, 0.08, 0.25}[trial % 3];
      Warp warp = full_warp(augmentation, size, is_free, random);
      for (int axis = 0; axis < 3; ++axis) {
        for (double& element : warp.matrix[axis]) element *= is_free[axis] ? 1 + trial / 3 : 1;  // Takes more tiles.
      }
      Extent start{};
      for (int axis = 0; axis < 3; ++axis) start[axis] = random.below(extent[axis] + 4) - 2 - size[axis] / 2;
      sampler.read(source, start, warp, cut.image, cut.labels, scratch);
      for (int64_t i = 0; i < voxels_in(size); ++i) {
        const Point place = place_of(warp, start, size, voxel_at(i, size));
        for (int c = 0; c < 2; ++c) ASSERT_NEAR(cut.image[2 * i + c], interpolated(channels[c], extent, place), 1e-3);
        if (std::ranges::any_of(place, [](double x) { return std::abs(x - std::round(x)) > 0.499; })) continue;
        ASSERT_EQ(cut.labels[i],
                  padded(stripes, extent, {std::lround(place[0]), std::lround(place[1]), std::lround(place[2])}));
      }
    }
  }
  EXPECT_LE(scratch.capacity() * sizeof(float), ArrayVolume::scratch_bytes({1, 1, 1}));
}

TEST_F(Augmentation, EachVoxelKeepsTheClassOfThePlaceThatItShows) {
  const Extent extent{44, 40, 42};
  const auto set = map_of(extent, stripes, {1, 1.5, 1});
  for (Transform transform : {Transform{.height = 6, .width = 7, .channels = 4, .depth = 5},
                              Transform{.height = 9, .width = 8, .channels = 4}}) {
    transform.patch = kStrongest;
    transform.flip = transform.foreground_probability = 0.5;
    int64_t between_voxels = 0;
    for (uint64_t seed = 0; seed < 150; ++seed) {
      const Cut sample = cut(*set, transform, seed);
      for (size_t i = 0; i < sample.labels.size(); ++i) {
        const float* place = &sample.image[4 * i];
        if (place[3] < 1) continue;
        if (std::any_of(place, place + 3, [](float x) { return std::abs(x - std::round(x)) > 0.499; })) continue;
        between_voxels += place[0] != std::round(place[0]);
        ASSERT_EQ(sample.labels[i],
                  stripes(std::lround(place[0]) - 1, std::lround(place[1]) - 1, std::lround(place[2]) - 1));
      }
    }
    EXPECT_GT(between_voxels, 1000);
  }
}

TEST_F(Augmentation, AnObjectStaysUnderItsMaskThroughAllOfThem) {
  const auto disc = [](auto d, auto, auto w) { return std::hypot(d - 20, w - 27) < 13 ? 1 : 0; };
  add_case("a", {48, 1, 48}, disc, disc);
  const auto set = prepared();
  Transform transform{.height = 40, .width = 44, .channels = 1, .flip = 0.5, .brightness = 0.25, .noise = 0.05};
  transform.patch = {.rotate = 180,
                     .scale = {0.7, 1.4},
                     .elastic = 0.1,
                     .contrast = 0.25,
                     .gamma = 0.5,
                     .blur = 1,
                     .low_resolution = 0.5};
  for (uint64_t seed = 0; seed < 200; ++seed) {
    const Cut sample = cut(*set, transform, seed);
    const float middle = std::midpoint(std::ranges::min(sample.image), std::ranges::max(sample.image));
    double both = 0;
    double either = 0;
    for (size_t i = 0; i < sample.labels.size(); ++i) {
      both += sample.image[i] > middle && sample.labels[i] == 1;
      either += sample.image[i] > middle || sample.labels[i] == 1;
    }
    // A shift by two pixels gives 0.82.
    ASSERT_GT(both / either, 0.85) << seed;
  }
}

TEST_F(Augmentation, AnImageIsCutRowByRowAndItsIgnoredPixelsAreNeverBlended) {
  const Voxels number = [](auto d, auto, auto w) { return 1000 * d + w; };
  write_file(data / "case_0_x.npy", npy_volume({70, 1, 300}, number));
  write_file(data / "case_0_y.npy", npy_volume({70, 1, 300}, [](auto d, auto, auto w) { return (d + w) % 2 * 255; }));
  const auto set = open_volumes(DataRoots({data}), data, {.cache = cache, .classes = kMaxVoxelClasses});
  set->prepare();
  const Cut plain = cut(*set, {.height = 60, .width = 9, .channels = 1}, 0);
  for (int64_t i = 0; i < 60 * 9; ++i) {
    const auto value = static_cast<int64_t>(plain.image[i]);
    ASSERT_EQ(value, plain.image[0] + number(i / 9, 0, i % 9));
    ASSERT_EQ(plain.labels[i], (value / 1000 + value) % 2 * kIgnoredClass);
  }
  std::set<int> classes;
  for (uint64_t seed = 0; seed < 20; ++seed) {
    const Cut sample = cut(*set, {.height = 60, .width = 9, .channels = 1, .patch = kStrongest}, seed);
    classes.insert(sample.labels.begin(), sample.labels.end());
  }
  EXPECT_THAT(classes, ElementsAre(0, kIgnoredClass));
}

TEST_F(Augmentation, FlipsOnlyTheNamedAxes) {
  const auto set = map_of({4, 1, 5}, stripes, {1, 1, 1});
  const auto corners = [&](const std::array<bool, 3>& axes) {
    const Transform transform{.height = 4, .width = 5, .channels = 4, .patch = {.flip_axes = axes}, .flip = 0.5};
    std::set<float> found;
    for (uint64_t seed = 0; seed < 40; ++seed) {
      const Cut sample = cut(*set, transform, seed);
      found.insert(10 * sample.image[0] + sample.image[2]);
    }
    return found;
  };
  EXPECT_THAT(corners({true, true, true}), ElementsAre(11, 15, 41, 45));
  EXPECT_THAT(corners({true, false, false}), ElementsAre(11, 41));
  EXPECT_THAT(corners({false, false, true}), ElementsAre(11, 15));
}

TEST_F(Augmentation, ACaseSmallerThanThePatchMovesOnlyInAJobThatWarps) {
  add_case("a", {6, 1, 6}, ramp, [](auto...) { return 1; });
  const auto set = prepared();
  const auto first_voxels = [&](const PatchAugmentation& augmentation) {
    std::set<int64_t> found;
    for (uint64_t seed = 0; seed < 100; ++seed) {
      const Cut sample = cut(*set, {.height = 6, .width = 8, .channels = 1, .patch = augmentation}, seed);
      if (std::ranges::count(sample.labels, 1) < 36) continue;
      found.insert(std::ranges::find(sample.labels, 1) - sample.labels.begin());
    }
    return found;
  };
  EXPECT_THAT(first_voxels({}), ElementsAre(1));
  EXPECT_THAT(first_voxels({.rotate = 1}), ElementsAre(0, 1, 2));
}

TEST_F(Augmentation, RepeatedCasesAreShuffledOverTheEpochAndAlikeOnAnyThreadsAndRanks) {
  for (const char* name : {"a", "b", "c"}) add_case(name, {20, 18, 16}, speckle, stripes);
  const Subset cases(prepared());
  LoaderOptions options{.transform = {.height = 5, .width = 6, .channels = 1, .depth = 4, .patch = kStrongest},
                        .batch = 12,
                        .shuffle = true,
                        .repeats = 8};
  options.transform.patch.blur = options.transform.patch.gamma = 1;
  ASSERT_EQ(Loader::batches_per_epoch(cases, options), 2);
  Loader whole(cases, options);
  options.batch = 6;
  options.ranks = 2;
  options.rank = 1;
  options.threads = 3;
  Loader second_half(cases, options);
  std::vector<int64_t> order;
  std::set<std::vector<std::byte>> patches;
  for (int step = 0; step < 2; ++step) {
    const Batch& batch = whole.next();
    for (const auto& [name, tensor] : second_half.next().tensors) {
      EXPECT_TRUE(std::ranges::equal(tensor, std::span(batch.tensors.at(name)).last(tensor.size())));
    }
    const Batch::Tensor& images = batch.tensors.find(fields::kImage)->second;
    const int64_t bytes = std::ssize(images) / 12;
    for (auto first = images.begin(); first != images.end(); first += bytes) patches.emplace(first, first + bytes);
    order.insert(order.end(), batch.indices.begin(), batch.indices.end());
  }
  EXPECT_EQ(patches.size(), 24);
  for (const int64_t index : {0, 1, 2}) EXPECT_EQ(std::ranges::count(order, index), 8);
  EXPECT_FALSE(std::equal(order.begin() + 3, order.end(), order.begin()));
}

TEST(Warp, ACoarseOrThinAxisIsFixed) {
  const Extent volume{99, 99, 99};
  EXPECT_EQ(free_axes({40, 56, 40}, volume, {1, 2, 1}), kAllFree);
  EXPECT_THAT(free_axes({64, 64, 40}, volume, {0.6, 0.6, 3.6}), ElementsAre(true, true, false));
  EXPECT_THAT(free_axes({16, 64, 64}, volume, {1, 1, 1}), ElementsAre(false, true, true));
  EXPECT_THAT(free_axes({64, 1, 8}, volume, {1, 1, 5}), ElementsAre(true, false, true));
  EXPECT_THAT(free_axes({8, 8, 8}, {99, 99, 1}, {1, 1, 1}), ElementsAre(true, true, false));
}

TEST(Warp, RotationKeepsMillimetresAndItsLimit) {
  const Spacing spacing{2, 0.8, 1.1};
  Random random({2});
  for (const FreeAxes& is_free : {kAllFree, FreeAxes{true, true, false}}) {
    double most_degrees = 0;
    for (int trial = 0; trial < 200; ++trial) {
      const Warp::Matrix matrix = full_warp({.rotate = 30}, {9, 9, 9}, is_free, random, spacing).matrix;
      const Point step{random.normal(), random.normal(), random.normal()};
      Point moved{};
      for (int i = 0; i < 9; ++i) moved[i / 3] += matrix[i / 3][i % 3] * step[i % 3];
      const auto length = [&](const Point& p) { return std::hypot(p[0] * 2, p[1] * 0.8, p[2] * 1.1); };
      ASSERT_NEAR(length(moved), length(step), 1e-12);
      ASSERT_TRUE(is_free[2] || moved[2] == step[2]);
      const double cosine = (matrix[0][0] + matrix[1][1] + matrix[2][2] - 1) / 2;
      most_degrees = std::max(most_degrees, std::acos(cosine) * 180 / std::numbers::pi);
    }
    EXPECT_NEAR(most_degrees, 29.5, 0.5);
  }
}

TEST(Warp, ScaleIsLogUniformAndHasItsProbability) {
  Random random({3});
  std::array<int, 3> octaves{};
  for (int trial = 0; trial < 6000; ++trial) {
    const auto warp = choose_warp({.scale = {0.5, 4}}, {4, 9, 9}, {false, true, true}, {1, 1, 1}, random);
    if (!warp) continue;
    ASSERT_EQ(warp->matrix[0][0], 1);
    ++octaves.at(static_cast<size_t>(1 - std::log2(warp->matrix[1][1])));
  }
  for (const int count : octaves) EXPECT_NEAR(count, 2000 * warp_probability({4, 9, 9}), 100);
}

TEST(Warp, AnElasticFieldKeepsItsLimitAndNeverFolds) {
  const Extent size{20, 1, 30};
  Random random({4});
  for (const double strength : {0.05, 0.1, 0.2, 0.25}) {
    const Warp warp = full_warp({.elastic = strength}, size, {true, false, true}, random);
    for (int64_t i = 0; i < 19 * 29; ++i) {
      const auto [d, h, w] = voxel_at(i, {19, 1, 29});
      const Point here = place_of(warp, {}, size, {d, 0, w});
      const Point down = place_of(warp, {}, size, {d + 1, 0, w});
      const Point across = place_of(warp, {}, size, {d, 0, w + 1});
      ASSERT_LE(std::abs(here[0] - d), strength * 20);
      ASSERT_EQ(here[1], 0);
      ASSERT_GT((down[0] - here[0]) * (across[2] - here[2]), (down[2] - here[2]) * (across[0] - here[0]));
    }
  }
}

class Filters : public testing::Test {
 protected:
  PatchFilters of(const Extent& size, const FreeAxes& is_free = kAllFree) { return {values, size, is_free, scratch}; }

  std::vector<float> values;
  std::vector<float> scratch;
};

TEST_F(Filters, BlurSpreadsAPointAsAGaussianAlongTheFreeAxes) {
  const Extent size{9, 3, 11};
  values.resize(2 * voxels_in(size));
  values[2 * ((4 * 3 + 1) * 11 + 5) + 1] = 1;
  of(size, {true, false, true}).blur(1);
  for (int64_t i = 0; i < voxels_in(size); ++i) {
    const auto [d, h, w] = voxel_at(i, size);
    const double density = std::exp(-((d - 4) * (d - 4) + (w - 5) * (w - 5)) / 2.0) / (2 * std::numbers::pi);
    ASSERT_EQ(values[2 * i], 0);
    ASSERT_NEAR(values[2 * i + 1], h == 1 ? density : 0, 2e-4);
  }
}

TEST_F(Filters, LowResolutionKeepsTheNearestAndInterpolatesThem) {
  values = {9, 0, 9, 9, 3, 9, 9, 9, 9};
  of({1, 1, 9}, {true, true, false}).lower_resolution(1.0 / 3);
  EXPECT_THAT(values, ElementsAre(9, 0, 9, 9, 3, 9, 9, 9, 9));
  of({1, 1, 9}).lower_resolution(1.0 / 3);
  EXPECT_THAT(values, Pointwise(FloatNear(1e-5), {0, 0, 1, 2, 3, 5, 7, 9, 9}));
}

TEST_F(Filters, ContrastKeepsTheRangeAndGammaTheMoments) {
  values = {0, 7, 3, 7, 5, 7, 8, 7};
  of({1, 1, 4}).scale_contrast(0, 2);
  EXPECT_THAT(values, ElementsAre(0, 7, 2, 7, 6, 7, 8, 7));

  // The squares 0, 1, 4, 9 have the mean 3.5 and the deviation 3.5.
  const float gain = std::sqrt(1.25F) / 3.5F;
  for (const bool from_most : {false, true}) {
    values = {0, 1, 2, 3};
    of({1, 1, 4}).correct_gamma(0, 2, from_most);
    for (int i = 0; i < 4; ++i) {
      EXPECT_NEAR(from_most ? 3 - values[3 - i] : values[i], 1.5 + gain * (i * i - 3.5), 1e-4);
    }
  }
  values = {2, 2, 2};
  of({1, 1, 3}).correct_gamma(0, 2, false);
  EXPECT_THAT(values, Each(2));
}

}  // namespace
}  // namespace traind
