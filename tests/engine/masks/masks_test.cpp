#include <png.h>

#include <cmath>
#include <functional>

#include "engine/data/masks/pairs.h"
#include "engine/data/roots.h"
#include "engine/data/volumes/prepared_case.h"
#include "engine/data/volumes/volume_set.h"
#include "engine/tasks/segmentation/inference.h"
#include "tests/support.h"

namespace traind {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::FloatNear;
using testing::HasSubstr;
using testing::Pointwise;

constexpr int kHeight = 40;
constexpr int kWidth = 48;

using Pixels = std::function<int(int y, int x)>;

// Grey or RGB, by the number of channels.
template <typename Sample = uint8_t>
void write_png(const fs::path& path, const std::vector<Pixels>& channels, int width = kWidth) {
  std::vector<Sample> samples;
  for (int at = 0; at < kHeight * width; ++at) {
    for (const Pixels& channel : channels) samples.push_back(channel(at / width, at % width));
  }
  png_image image{.version = PNG_IMAGE_VERSION, .width = static_cast<png_uint_32>(width), .height = kHeight};
  image.format =
      (channels.size() == 3 ? PNG_FORMAT_FLAG_COLOR : 0) | (sizeof(Sample) == 2 ? PNG_FORMAT_FLAG_LINEAR : 0);
  fs::create_directories(path.parent_path());
  ASSERT_NE(png_image_write_to_file(&image, path.c_str(), 0, samples.data(), 0, nullptr), 0);
}

int gradient(int y, int x) { return 5 * y + x; }

// A block of this value and size on `rest`.
Pixels block(int value, int top, int left, int side, const Pixels& rest = [](int, int) { return 0; }) {
  return [=](int y, int x) { return y >= top && y < top + side && x >= left && x < left + side ? value : rest(y, x); };
}

std::vector<float> values_of(const Pixels& pixels, float white) {
  std::vector<float> values(size_t{kHeight} * kWidth);
  for (int at = 0; at < std::ssize(values); ++at) values[at] = pixels(at / kWidth, at % kWidth) / white;
  return values;
}

class MaskFolder : public testing::Test {
 protected:
  void add(const std::string& name, const Pixels& mask) const {
    write_png(data / "images" / (name + ".png"), {gradient});
    write_png(data / "masks" / (name + ".png"), {mask});
  }
  void add_usual(int count, const Pixels& mask) const {
    for (int index = 0; index < count; ++index) add("usual" + std::to_string(index), mask);
  }
  std::shared_ptr<const VolumeSet> open(VolumeOptions options = {}) const {
    options.cache = cache;
    return open_masks(DataRoots({data}), data, options);
  }
  std::string refusal(const VolumeOptions& options = {}) const {
    return error_of([&] { open(options); });
  }
  // Of a case as the model gets it, unstandardised.
  std::vector<float> pixels(int64_t index, VolumeOptions options = {}) const {
    options.preprocessing.mean = {0};
    options.preprocessing.deviation = {1};
    const auto set = open(options);
    set->prepare();
    std::vector<float> values(set->info().schema.image().shape.back() * kHeight * kWidth);
    std::vector<float> buffer;
    set->open(index).image.read({.size = {kHeight, 1, kWidth}}, values, buffer);
    return values;
  }
  // "a.png: a_mask.png" for each case of a folder with these empty files.
  std::vector<std::string> pairs(const std::vector<std::string>& files,
                                 const std::set<std::string>& earlier = {}) const {
    fs::remove_all(data);
    for (const std::string& file : files) write_file(data / file, "");
    std::vector<std::string> found;
    for (const CaseFiles& one : list_pairs(DataRoots({data}), data, earlier).cases) {
      std::string text;
      for (const fs::path& image : one.images) text += image.filename().string() + ": ";
      found.push_back(text + one.labels.filename().string());
    }
    return found;
  }

  ScratchFolder scratch;
  fs::path data = scratch.path / "data";
  DataCache cache{scratch.path / "cache", 1 << 30};
};

TEST_F(MaskFolder, PairsByStemWithTheUsualWords) {
  EXPECT_THAT(pairs({"Images/a.JPG", "Images/b.png", "Images/c_img.tif", "Images/d.jpg", "Images/img_7.png",
                     "Images/notes.txt", "Ground_Truth/A_Mask.png", "Ground_Truth/b-seg.tif", "Ground_Truth/c_gt.png",
                     "Ground_Truth/d.jpg.png", "Ground_Truth/mask_7.png"}),
              ElementsAre("a.JPG: A_Mask.png", "b.png: b-seg.tif", "c_img.tif: c_gt.png", "d.jpg: d.jpg.png",
                          "img_7.png: mask_7.png"));
  EXPECT_THAT(pairs({"images/a.png", "images/a_mask.png", "labels/a.png", "labels/a_mask.png"}),
              ElementsAre("a.png: a.png", "a_mask.png: a_mask.png"));
  EXPECT_THAT(pairs({"imagesTr/a_0000.png", "imagesTr/a_0001.png", "labelsTr/a.png"}),
              ElementsAre("a_0000.png: a_0001.png: a.png"));
  EXPECT_THAT(pairs({"images/IMG_0001.jpg", "masks/IMG_0001.png"}), ElementsAre("IMG_0001.jpg: IMG_0001.png"));
  EXPECT_THAT(pairs({"images/p/1.png", "images/q/1.png", "masks/p/1.png", "masks/q/1_mask.png"}),
              ElementsAre("1.png: 1.png", "1.png: 1_mask.png"));
  EXPECT_THAT(pairs({"images/a.png", "images/b.png", "masks/a.png"}, {"a", "b"}), ElementsAre("a.png: a.png"));
}

TEST_F(MaskFolder, RefusesWhatCannotBePairedInOneWay) {
  const auto refusal_of = [&](const std::vector<std::string>& files) { return error_of([&] { pairs(files); }); };
  EXPECT_THAT(refusal_of({"images/a.png", "images/b.png", "masks/a.png"}), HasSubstr("images/b.png has no mask"));
  EXPECT_THAT(refusal_of({"images/a.png", "masks/a.png", "masks/a_seg.png"}), HasSubstr("could both be the mask of"));
  EXPECT_THAT(refusal_of({"images/a.png", "images/a.jpg", "masks/a.png"}), HasSubstr("would have one mask"));
  EXPECT_THAT(refusal_of({"images/a_img.png", "images/a_raw.png", "masks/a.png"}),
              HasSubstr("could be the mask of both"));
  EXPECT_THAT(refusal_of({"images/a.png", "masks/a.png", "labels/a.png"}), HasSubstr("could both hold the masks"));
  EXPECT_THAT(refusal_of({"images/val/a.png", "masks/val/a.png"}), HasSubstr("a folder for each split"));
  EXPECT_THAT(refusal_of({"imagesTr/a_0001.png", "labelsTr/a.png"}), HasSubstr("channel 0000 is missing"));
}

TEST_F(MaskFolder, IsNoFolderOfBoxesOrOfScans) {
  for (const char* file : {"boxes/images/a.jpg", "boxes/labels/a.txt", "scans/imagesTr/a.nii", "scans/labelsTr/a.nii",
                           "faces/mask/a.jpg", "faces/bare/a.jpg"}) {
    write_file(data / file, "");
  }
  for (const char* folder : {"boxes", "scans", "faces"})
    EXPECT_FALSE(holds_pairs(DataRoots({data}), data / folder)) << folder;
}

TEST_F(MaskFolder, WhiteIsOneAtAnyDepthAndTheCacheKeepsBytes) {
  add("a", block(255, 4, 4, 9));
  EXPECT_EQ(pixels(0), values_of(gradient, 255));
  for (const fs::directory_entry& entry : fs::directory_iterator(cache.volumes())) {
    if (entry.path().extension() != ".image") continue;
    EXPECT_LT(entry.file_size(), kHeight * kWidth + 200);
  }
  const Pixels clipped = [](int y, int x) { return std::clamp(gradient(y, x), 51, 102); };
  EXPECT_EQ(pixels(0, {.preprocessing = {.clip = {{0.2, 0.4}}}}), values_of(clipped, 255));

  const Pixels fine = [](int y, int x) { return 1500 * y + x; };
  write_png<uint16_t>(data / "images/a.png", {fine});
  EXPECT_EQ(pixels(0), values_of(fine, 65535));
}

TEST_F(MaskFolder, GreyAndRgbAreConverted) {
  add_usual(2, block(255, 4, 4, 9));
  const auto all = [](int value) { return [=](int, int) { return value; }; };
  write_png(data / "images/usual1.png", {all(200), all(100), all(50)});
  EXPECT_TRUE(open()->has_byte_images());
  EXPECT_EQ(pixels(0).at(3 * 7 + 2), 7 / 255.0F);
  const std::vector<float> rgb = pixels(1);
  EXPECT_THAT(std::vector(rgb.end() - 3, rgb.end()), ElementsAre(200 / 255.0F, 100 / 255.0F, 50 / 255.0F));
  EXPECT_THAT(pixels(1, {.channels = 1}), Each(std::round(0.299F * 200 + 0.587F * 100 + 0.114F * 50) / 255));
}

TEST_F(MaskFolder, SpacingShrinksAnImageAndNeverBlendsItsMask) {
  add("a", block(255, 5, 5, 9));
  const auto set = open({.preprocessing = {.spacing = Spacing{2, 1, 2}, .mean = {0}, .deviation = {1}}});
  set->prepare();
  ASSERT_THAT(set->label_layout(0).extent, ElementsAre(kHeight / 2, 1, kWidth / 2));
  std::vector<float> row(3);
  std::vector<float> buffer;
  set->open(0).image.read({.size = {1, 1, 3}}, row, buffer);
  EXPECT_THAT(row, Pointwise(FloatNear(1e-6), std::vector{3 / 255.0F, 5 / 255.0F, 7 / 255.0F}));
  std::vector<uint8_t> classes(7);
  set->open(0).read_labels({{3, 0, 1}, {1, 1, 7}}, classes, buffer);
  EXPECT_THAT(classes, ElementsAre(0, 1, 1, 1, 1, 1, 0));
}

TEST_F(MaskFolder, RareAndThinClassesAreNoStrays) {
  const auto classes_with = [&](const Pixels& usual, const Pixels& rare) {
    add_usual(9, usual);
    add("rare", rare);
    return open()->info().labels.values();
  };
  const Pixels shades = block(255, 20, 20, 9, block(127, 4, 4, 9));
  EXPECT_THAT(classes_with(shades, block(60, 32, 2, 3, shades)), ElementsAre(0, 60, 127, 255));
  const Pixels numbers = block(1, 4, 4, 9);
  EXPECT_THAT(classes_with(numbers, block(2, 30, 30, 1, numbers)), ElementsAre(0, 1, 2));
  EXPECT_THAT(classes_with(numbers, block(7, 4, 4, 9)), ElementsAre(0, 1, 7));
  const Pixels outlined = block(255, 5, 5, 9, block(128, 4, 4, 11));
  EXPECT_THAT(classes_with(outlined, outlined), ElementsAre(0, 128, 255));
  const Pixels lanes = [](int, int x) { return x % 8 == 4 ? 50 * (x / 16 + 1) : 0; };
  EXPECT_THAT(classes_with(lanes, lanes), ElementsAre(0, 50, 100, 150));
  const Pixels on_grey = block(30, 4, 4, 9, [](int, int) { return 10; });
  EXPECT_THAT(classes_with(on_grey, on_grey), ElementsAre(10, 30));
}

TEST_F(MaskFolder, StraysAreRefusedWithTheLineThatSettlesThem) {
  const Pixels shades = block(255, 20, 20, 9, block(127, 4, 4, 9));
  add_usual(3, shades);
  add("odd", block(233, 0, 0, 1, block(255, 20, 20, 9, block(128, 4, 4, 9))));
  EXPECT_THAT(refusal(), AllOf(HasSubstr("masks/odd.png"), HasSubstr("128 (81 pixels), 233 (1 pixel)"),
                               HasSubstr(R"("labels": {"background": 0, "127": [127, 128], "255": [255, 233]})")));
  add_usual(3, block(255, 4, 4, 9));
  add("odd", block(1, 4, 4, 9));
  EXPECT_THAT(refusal(), HasSubstr(R"("labels": {"background": 0, "255": [255, 1]})"));
  add("odd", [](int y, int x) { return std::clamp(1000 - 3 * ((y - 20) * (y - 20) + (x - 20) * (x - 20)), 0, 255); });
  EXPECT_THAT(refusal(), HasSubstr(R"("labels": {"background": "~0", "255": "~255"})"));
}

TEST_F(MaskFolder, SpecksOfSmallNumbersAreStrays) {
  const Pixels white = block(255, 4, 4, 9);
  add_usual(3, white);
  add("odd", block(1, 20, 20, 1, block(2, 24, 24, 1, white)));
  EXPECT_THAT(refusal(), HasSubstr(R"("labels": {"background": [0, 1, 2], "255": 255})"));
  const Pixels ones = block(1, 4, 4, 9);
  add_usual(3, ones);
  add("odd", block(37, 20, 20, 1, ones));
  EXPECT_THAT(refusal(), HasSubstr("37 (1 pixel)"));
}

TEST_F(MaskFolder, RefusesAnotherSizeAndASetWithoutForeground) {
  add_usual(2, block(0, 0, 0, 0));
  EXPECT_THAT(refusal({.needs_foreground = true}), HasSubstr("data has no foreground"));
  add("void", block(255, 4, 4, 9));
  EXPECT_THAT(refusal({.labels = {.ignored = {255}}, .needs_foreground = true}), HasSubstr("has no foreground"));
  write_png(data / "masks/void.png", {gradient}, 20);
  EXPECT_THAT(refusal(), AllOf(HasSubstr("masks/void.png is 20 x 40 pixels"), HasSubstr("images/void.png is 48 x 40")));
}

TEST_F(MaskFolder, IgnoredPixelsAreNoForegroundAndAreNotScored) {
  add("a", block(1, 0, 0, 2, block(255, 10, 0, 30)));
  const auto set = open({.labels = {.ignored = {255}}});
  set->prepare();
  EXPECT_TRUE(set->info().has_ignored);
  Random random({1});
  for (int draw = 0; draw < 20; ++draw)
    EXPECT_THAT(set->open(0).foreground.pick(random).value_or(Extent{9}), Each(testing::Lt(2)));

  const PatchModel says_foreground = [](std::span<const float>, std::span<float> probabilities) {
    for (size_t at = 0; at < probabilities.size(); ++at) probabilities[at] = at % 2 == 0 ? 0.25 : 0.75;
  };
  CaseScores scores;
  validate_volumes(Subset(set), {.patch = {16, 1, 16}}, {}, says_foreground,
                   [&](CaseScores one) { scores = std::move(one); });
  const double scored = kHeight * kWidth - 30 * 30;
  EXPECT_THAT(scores.labelled, ElementsAre(scored - 4, 4));
  EXPECT_FLOAT_EQ(scores.dice.at(1), 2 * 4 / (scored + 4));
  EXPECT_NEAR(scores.cross_entropy, -((scored - 4) * std::log(0.25) + 4 * std::log(0.75)) / scored, 1e-5);
}

TEST_F(MaskFolder, ADamagedMaskIsSkipped) {
  add_usual(3, block(255, 4, 4, 9));
  const fs::path mask = data / "masks/usual1.png";
  fs::resize_file(mask, fs::file_size(mask) - 30);
  const auto set = open();
  EXPECT_EQ(set->info().samples, 2);
  ASSERT_EQ(set->info().skipped.size(), 1U);
  EXPECT_EQ(set->info().skipped[0].path, mask);
}

}  // namespace
}  // namespace traind
