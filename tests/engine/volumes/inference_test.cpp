#include "engine/tasks/task.h"

#include <malloc.h>

#include <cmath>
#include <set>

#include "engine/data/overlay.h"
#include "engine/data/volumes/nifti.h"
#include "engine/tasks/segmentation/prediction.h"
#include "engine/tasks/segmentation/sliding_windows.h"
#include "tests/engine/volumes/files.h"

#ifdef __SANITIZE_ADDRESS__
extern "C" size_t __sanitizer_get_current_allocated_bytes();  // GCC has no header for it.
#endif

namespace traind {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

// Gives 0.8 to the class whose number is nearest to the voxel's value, and 0.1 to each of the other two.
void reads_labels(std::span<const float> patches, std::span<float> probabilities) {
  for (size_t i = 0; i < probabilities.size(); ++i) {
    probabilities[i] = std::lround(patches[i / 3]) == static_cast<int64_t>(i % 3) ? 0.8F : 0.1F;
  }
}

int64_t heap_bytes() {
#ifdef __SANITIZE_ADDRESS__
  return __sanitizer_get_current_allocated_bytes();
#else
  const struct mallinfo2 heap = ::mallinfo2();
  return heap.uordblks + heap.hblkhd;
#endif
}

class Inference : public VolumeFolder {
 protected:
  void predict(const Preprocessing& preprocessing, const Windows& windows, const PatchModel& model = reads_labels,
               const LabelValues& values = {}) const {
    predict_mask(std::array{File::open(source, O_RDONLY)}, mask, {preprocessing, LabelMap::of(values), windows}, model);
  }
  std::string mask_voxels() const {
    const auto volume = open_volume(File::open(mask, O_RDONLY));
    std::string bytes(4 * voxels_in(volume->layout().extent), '\0');
    volume->read_next({reinterpret_cast<float*>(bytes.data()), bytes.size() / 4});
    return bytes;
  }

  fs::path source = scratch.path / "source";
  fs::path mask = scratch.path / "mask";
};

TEST_F(Inference, BlendsAsAWholeVolumeOfAccumulatorsWould) {
  // Each answer depends on the window, so a wrong weight shows.
  const auto answer = [](float corner, float value) { return std::sin(corner + value); };
  const Extent extent{11, 3, 14};
  const Windows windows{.patch = {4, 5, 6}, .batch = 3, .classes = 1};
  const PatchModel model = [&](std::span<const float> patches, std::span<float> probabilities) {
    for (size_t i = 0; i < patches.size(); ++i) probabilities[i] = answer(patches[i / 120 * 120 + 6], patches[i]);
  };
  const auto bell = [](int64_t i, int64_t side) {
    return i < 0 || i >= side ? 0 : std::cbrt(std::exp(-0.5 * std::pow((i - (side - 1) / 2.0) / (side / 8.0), 2)));
  };
  const auto expected = [&](const Extent& at) {
    double sum = 0;
    double weights = 0;
    for (const int64_t d : {0, 1, 3, 5, 7}) {
      for (const int64_t w : {0, 2, 5, 8}) {
        const double weight = bell(at[0] - d, 4) * bell(at[2] - w, 6);
        sum += weight * answer(ramp(d, 0, w), ramp(at[0], at[1], at[2]));
        weights += weight;
      }
    }
    return sum / weights;
  };
  write_file(source, npy_volume(extent, ramp));
  const PreparedImage image(File::open(source, O_RDONLY));
  const std::array orders{VolumeLayout{extent, 1, false}, VolumeLayout{extent, 1, true}};
  SlidingWindows sliding(windows, orders, scratch.path);
  for (const VolumeLayout& order : orders) {
    int64_t planes = 0;
    const int64_t columns = order.stored()[2];
    sliding.run(image, order, model, [&](std::span<float> plane) {
      for (int64_t i = 0; i < std::ssize(plane); ++i) {
        ASSERT_NEAR(plane[i], expected(order.stored({planes, i / columns, i % columns})), 1e-6);
      }
      ++planes;
    });
    EXPECT_EQ(planes, order.planes());
  }
}

TEST_F(Inference, ASlabInAFileGivesTheSameBitsInLessMemory) {
  const PatchModel model = [](std::span<const float> patches, std::span<float> probabilities) {
    for (size_t i = 0; i < probabilities.size(); ++i) probabilities[i] = std::sin(patches[i / 3] + i);
  };
  // Volumes that are shorter and longer than a window, and an image.
  for (const auto& [extent, patch] :
       {std::pair<Extent, Extent>{{21, 3, 24}, {4, 5, 6}}, {{5, 19, 23}, {8, 4, 4}}, {{37, 1, 41}, {8, 1, 6}}}) {
    write_file(source, npy_volume(extent, ramp));
    const PreparedImage image(File::open(source, O_RDONLY));
    const std::array orders{VolumeLayout{extent, 1, false}, VolumeLayout{extent, 1, true}};
    const Windows in_memory{.patch = patch, .batch = 2, .classes = 3};
    Windows in_file = in_memory;
    in_file.slab_limit = 0;
    const auto planes_of = [&](const Windows& windows) {
      std::vector<float> all;
      SlidingWindows sliding(windows, orders, scratch.path);
      for (const VolumeLayout& order : orders) {
        sliding.run(image, order, model, [&](std::span<float> plane) {
          all.insert(all.end(), plane.begin(), plane.end());
          std::ranges::fill(plane, 7);
        });
      }
      return all;
    };
    EXPECT_EQ(planes_of(in_file), planes_of(in_memory));
    EXPECT_LT(SlidingWindows::bytes(in_file, orders), SlidingWindows::bytes(in_memory, orders));
  }
  EXPECT_EQ(std::distance(fs::directory_iterator(scratch.path), {}), 1);
}

TEST_F(Inference, ProbabilitiesAreAveragedInTheSourcesOwnOrder) {
  const Extent extent{4, 5, 6};
  const Windows windows{.patch = {3, 3, 3}, .classes = 3};
  // It is surer of the next class, so only its lower weight lets the other model decide.
  const PatchModel contrary = [](std::span<const float> patches, std::span<float> probabilities) {
    for (size_t i = 0; i < probabilities.size(); ++i)
      probabilities[i] = (std::lround(patches[i / 3]) + 1) % 3 == long(i % 3);
  };
  for (const std::string& orientation : all_orientations()) {
    write_file(source, nifti_file_as(orientation, extent, stripes));
    const auto add = [&](const char* turned_to, const PatchModel& model, const RunningMean::Weights& weights) {
      predict_mask(std::array{File::open(source, O_RDONLY)}, mask,
                   {.preprocessing = {.orientation = turned_to, .mean = {0}, .deviation = {1}}, .windows = windows},
                   model, {.weights = weights, .sums = scratch.path / "sums"});
    };
    add("PIL", reads_labels, {0, 2, 3});
    add("RAS", contrary, {2, 1, 3});
    EXPECT_EQ(mask_voxels(), nifti_file_as(orientation, extent, stripes).substr(352)) << orientation;
  }
  EXPECT_FALSE(fs::exists(scratch.path / "sums"));
}

TEST(Overlay, EveryClassHasItsOwnColour) {
  std::set<std::string> colours{ignored_colour()};
  for (int64_t index = 1; index < kMaxVoxelClasses; ++index) colours.insert(class_colour(index));
  EXPECT_EQ(std::ssize(colours), kMaxVoxelClasses);
}

// The task's scores, and the mean of one loss under "loss".
Scores validate(const Subset& cases, const Windows& windows, const std::string& loss = "dice_ce",
                const PatchModel& model = reads_labels) {
  const TaskDef& task = find_task("segment");
  const std::unique_ptr<Scorer> scorer = task.scorer({.outputs = windows.classes});
  double total = 0;
  task.validate_volumes(cases, windows, {}, {loss}, model,
                        [&](int64_t, double value, double, const Sample& statistics) {
                          total += value;
                          scorer->add(statistics);
                        });
  Scores scores = scorer->scores();
  scores["loss"] = total / cases.size();
  return scores;
}

TEST_F(Inference, ClassWeightsScaleTheCrossEntropy) {
  const auto along = [](const std::vector<float>& values) { return [=](auto, auto, auto w) { return values[w]; }; };
  add_case("a", {1, 1, 4}, along({0, 1, 1, 2}), along({0, 1, 0, 2}));
  add_case("b", {1, 1, 2}, along({1, 1}), along({1, 2}));
  const Subset cases(prepared());
  const auto loss_of = [&](const LossOptions& loss) {
    double total = 0;
    double weights = 0;
    const auto take = [&](int64_t, double value, double weight, const Sample&) {
      total += value;
      weights += weight;
    };
    find_task("segment").validate_volumes(cases, {.patch = {2, 2, 4}, .classes = 3}, {}, loss, reads_labels, take);
    return total / weights;
  };
  const double right = -std::log(0.8);
  const double wrong = -std::log(0.1);
  const std::vector<float> weights{1, 2, 5};
  const double a = 8 * right + wrong;
  const double b = 2 * right + 5 * wrong;
  EXPECT_NEAR(loss_of({"cross_entropy", 0, weights}), (a / 4 + b / 2) / (9.0 / 4 + 7.0 / 2), 1e-6);
  const double dice = 2 * loss_of({"dice_ce"}) - loss_of({"cross_entropy"});
  EXPECT_NEAR(2 * loss_of({"dice_ce", 0, weights}), dice + (a / 9 + b / 7) / 2, 1e-6);
}

TEST_F(Inference, ScoresAreMeansOverCasesAndForegroundClasses) {
  const auto along = [](const std::vector<float>& values) { return [=](auto, auto, auto w) { return values[w]; }; };
  add_case("a", {1, 1, 6}, along({0, 1, 1, 1, 2, 0}), along({0, 1, 0, 0, 2, 2}));
  add_case("b", {1, 1, 2}, along({1, 0}), along({1, 0}));
  const Subset cases(prepared());
  const Windows windows{.patch = {2, 2, 4}, .batch = 2, .classes = 3};
  const Scores scores = validate(cases, windows);
  EXPECT_FLOAT_EQ(scores.at("dice"), ((2.0 / 4 + 1) / 2 + 2.0 / 3) / 2);  // b neither has nor is given class 2.
  EXPECT_FLOAT_EQ(scores.at("iou"), ((1.0 / 3 + 1) / 2 + 1.0 / 2) / 2);
  const double cross_entropy = validate(cases, windows, "cross_entropy").at("loss");
  EXPECT_NEAR(cross_entropy, -(0.75 * std::log(0.8) + 0.25 * std::log(0.1)), 1e-6);
  EXPECT_NEAR(2 * scores.at("loss") - cross_entropy, 1 - (1.6 / 3.7 + 1.8 / 3.3 + 1.6 / 1.9 + 0) / 4, 1e-5);

  EXPECT_THAT(error_of([&] { validate(cases, {.patch = {2, 2, 2}}); }),
              HasSubstr("3 classes, and the model has 1 and 2"));
}

TEST_F(Inference, OnlyClassesThatTheLabelsHaveScore) {
  const auto along = [](const std::vector<float>& values) { return [=](auto, auto, auto w) { return values[w]; }; };
  add_case("a", {1, 1, 4}, along({1, 2, 0, 0}), along({1, 1, 0, 0}));
  add_case("b", {1, 1, 2}, along({1, 0}), nothing);
  add_case("c", {1, 1, 2}, nothing, nothing);
  const auto set = prepared();
  const Windows windows{.patch = {1, 1, 4}, .classes = 3};
  EXPECT_FLOAT_EQ(validate(Subset(set), windows).at("dice"), (2.0 / 3 + 0) / 2);
  EXPECT_FALSE(validate(Subset(set, {1, 2}), windows).contains("dice"));
}

TEST_F(Inference, TheLargestCaseIsPlannedTightlyAndNeverHeldWhole) {
  add_case("a", {8, 8, 8}, stripes, stripes);
  const Extent largest{96, 96, 40};
  add_case("b", largest, stripes, stripes);
  const Windows windows{.patch = {24, 24, 10}, .classes = 3, .overlap = 0};
  const int64_t planned = volume_validation_bytes(Subset(open()), windows);
  const Subset cases(prepared());
  const int64_t before = heap_bytes();
  int64_t held = 0;
  const Scores scores = validate(cases, windows, "dice_ce", [&](auto patches, auto probabilities) {
    held = std::max(held, heap_bytes() - before);
    reads_labels(patches, probabilities);
  });
  EXPECT_EQ(scores.at("dice"), 1);
  EXPECT_LE(held, planned);
#ifndef __SANITIZE_ADDRESS__  // Its count leaves out the allocator's own overhead.
  EXPECT_GE(held, planned - VolumeFile::kBytes);
#endif
  EXPECT_LT(held, voxels_in(largest) * 3 * 4 / 2);
}

TEST_F(Inference, AMaskHasItsSourcesGeometry) {
  const Extent extent{6, 12, 5};
  const Voxels blocks = [](auto d, auto h, auto w) { return stripes(d, h / 2, 2 * w); };
  const std::string file = nifti_file(extent, {blocks}, {3, 0.5, 1});
  const Windows windows{.patch = {8, 8, 4}, .batch = 2, .classes = 3};
  const Preprocessing resampled{.spacing = Spacing{1, 1, 1}, .mean = {0}, .deviation = {1}};
  for (const bool gzipped : {true, false}) {
    (gzipped ? write_gzipped : write_file)(source, file);
    predict(resampled, windows);
    EXPECT_EQ(mask_voxels(), voxel_bytes(extent, blocks, true));
    EXPECT_EQ(NiftiVolume(File::open(mask, O_RDONLY)).compressed(), gzipped);
  }
  const std::string written = File::open(mask, O_RDONLY).read_all();
  EXPECT_EQ(written.size(), 352 + voxels_in(extent));
  EXPECT_EQ(written.substr(kPixdim, 32), file.substr(kPixdim, 32));
  EXPECT_EQ(written.substr(252, 76), file.substr(252, 76));  // The qform and the sform.
  EXPECT_EQ(std::distance(fs::directory_iterator(scratch.path), {}), 2);
}

TEST_F(Inference, AMaskIsTheSameInSpaceForEveryOrderOfItsSource) {
  const Extent extent{4, 5, 6};
  // Gives each voxel the class of its place, so a volume that was not turned gets another mask.
  const PatchModel by_place = [&](std::span<const float> patches, std::span<float> probabilities) {
    std::vector<float> classes(patches.size());
    for (int64_t i = 0; i < std::ssize(patches); ++i) {
      const auto [d, h, w] = Extent{i / 30, i / 6 % 5, i % 6};
      classes[i] = patches[i] == ramp(d, h, w) ? stripes(d, h, w) : 0;
    }
    reads_labels(classes, probabilities);
  };
  const LabelValues values{0, 255, 2035};
  const Voxels expected = [&](auto d, auto h, auto w) { return values[stripes(d, h, w)]; };
  for (const std::string& orientation : all_orientations()) {
    write_file(source, nifti_file_as(orientation, extent, ramp));
    predict({.orientation = "RAS", .mean = {0}, .deviation = {1}}, {.patch = extent, .classes = 3}, by_place, values);
    EXPECT_EQ(mask_voxels(), nifti_file_as(orientation, extent, expected).substr(352)) << orientation;
  }
}

TEST_F(Inference, AnArrayGivesAnArray) {
  for (const bool fortran : {false, true}) {
    write_file(source, npy_volume({5, 6, 7}, stripes, fortran));
    predict({}, {.patch = {4, 4, 4}, .classes = 3});
    EXPECT_EQ(mask_voxels(), voxel_bytes({5, 6, 7}, stripes, fortran));
    EXPECT_EQ(open_volume(File::open(mask, O_RDONLY))->layout().reversed, fortran);
  }
}

TEST_F(Inference, PredictionIsPlannedFromTheHeader) {
  write_gzipped(source, nifti_file({64, 64, 12}, {stripes}));
  const Preprocessing preprocessing{.spacing = Spacing{2, 2, 1}};
  Windows windows{.patch = {16, 16, 8}, .classes = 3};
  const auto plan = [&] {
    return mask_prediction_bytes(std::array{File::open(source, O_RDONLY)}, {preprocessing, {}, windows});
  };
  const int64_t before = heap_bytes();
  int64_t held = 0;
  predict(preprocessing, windows, [&](auto, auto) { held = std::max(held, heap_bytes() - before); });
  EXPECT_LE(held, plan());
  EXPECT_GE(held, plan() * 3 / 4);
  windows.channels = 4;
  EXPECT_THAT(error_of(plan), HasSubstr("has 1 channels, and the model takes 4"));
}

}  // namespace
}  // namespace traind
