#include <stb/stb_image_write.h>
#include <tiffio.h>
#include <webp/encode.h>

#include "engine/data/photo_survey.h"
#include "tests/engine/data/fixture.h"

namespace traind {
namespace {

using testing::Optional;

struct TiffLayout {
  int photometric = PHOTOMETRIC_MINISBLACK;
  std::vector<uint16_t> extras;
  bool has_planes = false;
  bool is_big_endian = false;
  int pages = 1;
};

// One row of pixels, in which each pixel's bands lie together.
template <typename Sample>
void write_tiff(const fs::path& path, const std::vector<Sample>& samples, const TiffLayout& layout = {}) {
  const int bands = (layout.photometric == PHOTOMETRIC_RGB ? 3 : 1) + static_cast<int>(layout.extras.size());
  const int planes = layout.has_planes ? bands : 1;
  fs::create_directories(path.parent_path());
  TIFF* tiff = TIFFOpen(path.c_str(), layout.is_big_endian ? "wb" : "wl");
  for (int page = 0; page < layout.pages; ++page) {
    for (const auto& [tag, value] : std::initializer_list<std::pair<int, int>>{
             {TIFFTAG_IMAGEWIDTH, samples.size() / bands},
             {TIFFTAG_IMAGELENGTH, 1},
             {TIFFTAG_BITSPERSAMPLE, 8 * sizeof(Sample)},
             {TIFFTAG_SAMPLESPERPIXEL, bands},
             {TIFFTAG_SAMPLEFORMAT, std::is_signed_v<Sample> ? SAMPLEFORMAT_INT : SAMPLEFORMAT_UINT},
             {TIFFTAG_PHOTOMETRIC, layout.photometric},
             {TIFFTAG_PLANARCONFIG, layout.has_planes ? PLANARCONFIG_SEPARATE : PLANARCONFIG_CONTIG}}) {
      TIFFSetField(tiff, tag, value);
    }
    if (!layout.extras.empty()) TIFFSetField(tiff, TIFFTAG_EXTRASAMPLES, layout.extras.size(), layout.extras.data());
    for (int plane = 0; plane < planes; ++plane) {
      std::vector<Sample> row;
      for (size_t index = plane; index < samples.size(); index += planes) row.push_back(samples[index]);
      TIFFWriteScanline(tiff, row.data(), 0, plane);
    }
    TIFFWriteDirectory(tiff);
  }
  TIFFClose(tiff);
}

Pixels row_of(const fs::path& path, int64_t width, int64_t channels, const Decoding& decoding = {}) {
  return render(path, {.height = 1, .width = width, .channels = channels, .decoding = decoding});
}

TEST_F(Data, TheBackgroundShowsThroughEveryFormatsAlpha) {
  const Pixels rgba{200, 100, 0, 255, 200, 100, 0, 51, 9, 9, 9, 0};
  stbi_write_png((root / "png").c_str(), 3, 1, 4, rgba.data(), 0);
  stbi_write_bmp((root / "bmp").c_str(), 3, 1, 4, rgba.data());
  uint8_t* webp = nullptr;
  const size_t size = WebPEncodeLosslessRGBA(rgba.data(), 3, 1, 12, &webp);
  write_file(root / "webp", std::string(webp, webp + size));
  WebPFree(webp);
  write_tiff(root / "planes", rgba, {PHOTOMETRIC_RGB, {EXTRASAMPLE_UNASSALPHA}, true});
  write_tiff(root / "multiplied", Pixels{200, 100, 0, 255, 40, 20, 0, 51, 0, 0, 0, 0},
             {PHOTOMETRIC_RGB, {EXTRASAMPLE_ASSOCALPHA}});
  std::vector<uint16_t> deep;
  for (const uint8_t sample : rgba) deep.push_back(sample * 257);
  write_tiff(root / "deep", deep, {PHOTOMETRIC_RGB, {EXTRASAMPLE_UNASSALPHA}});
  for (const char* name : {"png", "bmp", "webp", "planes", "multiplied", "deep"}) {
    EXPECT_THAT(row_of(root / name, 3, 3), ElementsAre(200, 100, 0, 244, 224, 204, 255, 255, 255)) << name;
    EXPECT_THAT(row_of(root / name, 3, 3, {0}), ElementsAre(200, 100, 0, 40, 20, 0, 0, 0, 0)) << name;
  }
}

TEST_F(Data, SignedSamplesKeepTheirOrderOnOneScaleForTheSet) {
  write_tiff<int16_t>(root / "a/1.tif", {-1000, -900});
  write_tiff<int16_t>(root / "b/1.tif", {-950, -800}, {.is_big_endian = true});
  const std::optional<PixelRange> range = measure_range(*open_image_folder(roots, root));
  EXPECT_THAT(range, Optional(ElementsAre(-1000, -800)));
  EXPECT_THAT(row_of(root / "a/1.tif", 2, 1, {.range = range}), ElementsAre(0, 128));
  EXPECT_THAT(row_of(root / "b/1.tif", 2, 1, {.range = range}), ElementsAre(64, 255));

  write_tiff<int16_t>(root / "ends", {-32768, 0, 32767});
  write_tiff<int8_t>(root / "bytes", {-128, 0, 127});
  write_tiff<uint16_t>(root / "inverted", {65535, 32767, 0}, {PHOTOMETRIC_MINISWHITE});
  for (const char* name : {"ends", "bytes", "inverted"})
    EXPECT_THAT(row_of(root / name, 3, 1), ElementsAre(0, 128, 255)) << name;
}

class Ranges : public Data {
 protected:
  // 1,000 values from `least` to `least` + 100, of which `others` replace the first.
  template <typename Sample = uint16_t>
  void add(const std::string& name, int least, const std::vector<Sample>& others = {}) {
    std::vector<Sample> samples(1000);
    for (int index = 0; index < std::ssize(samples); ++index) samples[index] = least + index % 101;
    std::ranges::copy(others, samples.begin());
    write_tiff(root / name, samples);
  }

  PixelRange range() const { return measure_range(*open_image_folder(roots, root)).value_or(PixelRange{}); }
};

TEST_F(Ranges, AnEndThatCostsFewShadesIsTheUsualOne) {
  add("a/1.tif", 20);
  EXPECT_THAT(range(), ElementsAre(0, 120));
  add("a/1.tif", 29'000);
  EXPECT_THAT(range(), ElementsAre(29'000, 29'100));
  add("a/2.tif", 900);
  add("a/3.tif", 50'000);
  EXPECT_THAT(range(), ElementsAre(0, 65'535));
}

TEST_F(Ranges, HotPixelsDoNotDarkenTheOthers) {
  add("a/1.tif", 0, {65'535});
  EXPECT_THAT(range(), ElementsAre(0, 150));
  add("a/1.tif", 0, {65'535, 40'000});
  EXPECT_THAT(range(), ElementsAre(0, 500));
}

TEST_F(Ranges, AFillValueTakesFewShadesHoweverCommonItIs) {
  add<int16_t>("a/1.tif", -1000, std::vector<int16_t>(600, INT16_MIN));
  EXPECT_THAT(range(), ElementsAre(-1050, -900));
}

TEST_F(Ranges, AnOddPhotoIsCutOffButAnOddClassIsNot) {
  for (int index = 0; index < 10; ++index) add(fmt::format("a/{}.tif", index), 0);
  add("a/bright.tif", 20'000);
  EXPECT_THAT(range(), ElementsAre(0, 500));
  add("b/bright.tif", 20'000);
  EXPECT_THAT(range(), ElementsAre(0, 20'100));
}

TEST_F(Ranges, ASmallBrightSpotInEachPhotoKeepsItsBrightness) {
  add("a/1.tif", 0, {3000, 3001, 3002, 3003});
  add("b/1.tif", 0, {6000, 6001, 6002, 6003});
  EXPECT_THAT(range(), ElementsAre(0, 6003));
}

TEST_F(Data, BandsAndPagesAreLeftOutOnlyWhenThatIsAskedFor) {
  const std::vector<std::pair<TiffLayout, std::string>> cases{
      {{PHOTOMETRIC_RGB, {EXTRASAMPLE_UNSPECIFIED, EXTRASAMPLE_UNSPECIFIED}}, "it has 5 bands"},
      {{PHOTOMETRIC_RGB, {EXTRASAMPLE_UNASSALPHA, EXTRASAMPLE_UNSPECIFIED}, true}, "it has 5 bands"},
      {{PHOTOMETRIC_RGB, {EXTRASAMPLE_UNSPECIFIED}}, "it has 4 bands"},
      {{PHOTOMETRIC_MINISBLACK, {EXTRASAMPLE_UNSPECIFIED}}, "it has 2 bands"},
      {{.pages = 3}, "it has several pages"}};
  for (const auto& [layout, message] : cases) {
    write_tiff(root / "a/1.tif", Pixels(20, 7), layout);
    EXPECT_THAT(error_of([&] { open_image_folder(roots, root); }), HasSubstr("a/1.tif, " + message));
    EXPECT_THAT(error_of([&] { row_of(root / "a/1.tif", 1, 1); }), HasSubstr(message));
    EXPECT_THAT(row_of(root / "a/1.tif", 1, 1, {std::nullopt}), ElementsAre(7));
  }
}

TEST_F(Data, ASquashedPhotoKeepsBothEnds) {
  Pixels strip(40, 0);
  std::fill_n(strip.begin(), 10, 200);
  std::fill_n(strip.rbegin(), 10, 100);
  write_tiff(root / "a/1.tif", strip);
  Transform transform{.height = 8, .width = 8, .channels = 1, .crop_mode = CropMode::kSquash};
  const Pixels whole = render(root / "a/1.tif", transform);
  EXPECT_EQ(std::tuple(whole[0], whole[3], whole[63]), std::tuple(200, 0, 100));
  transform.crop_scale = {1, 1};
  for (uint64_t seed = 0; seed < 5; ++seed) EXPECT_EQ(render(root / "a/1.tif", transform, seed), whole);
  const auto set = open_image_folder(roots, root);
  EXPECT_TRUE(is_far_from(*set, 1));
  EXPECT_FALSE(is_far_from(*set, 30));
  EXPECT_TRUE(is_far_from(*set, 80));
}

TEST_F(Data, OneClassOfLongPhotosIsEnoughToSquashTheSet) {
  write_photos(root / "square", 100);
  for (int index = 0; index < 8; ++index) write_tiff(root / fmt::format("square/{}.tif", index), Pixels(5));
  EXPECT_FALSE(is_far_from(*open_image_folder(roots, root), 1));
  fs::create_directory(root / "long");
  for (int index = 0; index < 8; ++index) {
    fs::rename(root / fmt::format("square/{}.tif", index), root / fmt::format("long/{}.tif", index));
  }
  EXPECT_TRUE(is_far_from(*open_image_folder(roots, root), 1));
}

}  // namespace
}  // namespace traind
