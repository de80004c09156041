#include <stb/stb_image_write.h>
#include <tiffio.h>
#include <webp/encode.h>

#include <sstream>

#include "tests/engine/data/fixture.h"
#include "tests/engine/data/jpeg_files.h"

namespace traind {
namespace {

std::string webp_file(int width, int height, const std::string& rgb) {
  uint8_t* bytes = nullptr;
  const size_t size =
      WebPEncodeLosslessRGB(reinterpret_cast<const uint8_t*>(rgb.data()), width, height, width * 3, &bytes);
  std::string file(bytes, bytes + size);
  WebPFree(bytes);
  return file;
}

Transform without_alpha(Transform transform) {
  transform.decoding.background.reset();
  return transform;
}

enum class Layout { kStrips, kTiles };

void write_tiff(const fs::path& path, int width, int height, std::string rgba, Layout layout) {
  constexpr int kSide = 16;
  constexpr uint16_t kAlpha = EXTRASAMPLE_UNASSALPHA;
  TIFF* tiff = TIFFOpen(path.c_str(), "w");
  for (const auto& [tag, value] : {std::pair(TIFFTAG_IMAGEWIDTH, width),
                                   {TIFFTAG_IMAGELENGTH, height},
                                   {TIFFTAG_BITSPERSAMPLE, 8},
                                   {TIFFTAG_SAMPLESPERPIXEL, 4},
                                   {TIFFTAG_PHOTOMETRIC, PHOTOMETRIC_RGB},
                                   {TIFFTAG_COMPRESSION, COMPRESSION_LZW}}) {
    TIFFSetField(tiff, tag, value);
  }
  TIFFSetField(tiff, TIFFTAG_EXTRASAMPLES, 1, &kAlpha);
  if (layout == Layout::kStrips) {
    TIFFSetField(tiff, TIFFTAG_ROWSPERSTRIP, kSide);
    for (int y = 0; y < height; ++y) TIFFWriteScanline(tiff, &rgba[y * width * 4], y, 0);
  } else {
    TIFFSetField(tiff, TIFFTAG_TILEWIDTH, kSide);
    TIFFSetField(tiff, TIFFTAG_TILELENGTH, kSide);
    rgba.resize((height + kSide + 1) * width * 4);
    for (int top = 0; top < height; top += kSide) {
      for (int left = 0; left < width; left += kSide) {
        std::string tile;
        for (int y = top; y < top + kSide; ++y) tile += rgba.substr((y * width + left) * 4, kSide * 4);
        TIFFWriteTile(tiff, tile.data(), left, top, 0, 0);
      }
    }
  }
  TIFFClose(tiff);
}

TEST_F(Data, AFolderScanFindsPhotosByContentAndIgnoresClutter) {
  write_photos(root / "dog/indoors", 2);
  write_file(root / "cat/png.JPEG", png_file(1, 1, "abc"));
  write_file(root / "cat/no extension", jpeg_file(8, 8));
  write_file(root / "cat/empty.jpg", "");
  write_file(root / "cat/new.heic", "....ftypheic");
  write_tiff(root / "cat/raw.NEF", 1, 1, "rgba", Layout::kStrips);
  for (const char* clutter :
       {"cat/Thumbs.db", "cat/._a.jpg", "cat/notes.txt", "README", ".git/a.png", "__MACOSX/a.png"}) {
    write_file(root / clutter, "BMW, parked behind the cat");
  }
  const auto set = open_image_folder(roots, root);
  EXPECT_THAT(set->info().classes, ElementsAre("cat", "dog"));
  EXPECT_THAT(values_of<int32_t>(targets_of(whole_set(set, {4, 4, 3}))), ElementsAre(0, 0, 1, 1));
  ASSERT_EQ(set->info().skipped.size(), 2);
  EXPECT_EQ(set->info().skipped[0].reason, "it is empty");
  EXPECT_THAT(set->info().skipped[1].reason, HasSubstr("HEIF and AVIF images are not supported"));
  EXPECT_TRUE(set->info().warnings.empty());
}

TEST_F(Data, ClassesMapByName) {
  EXPECT_THAT(error_of([&] { open_image_folder(roots, root); }), HasSubstr("has 0 images"));
  write_photos(root / "dog", 1);
  EXPECT_THAT(values_of<int32_t>(targets_of(whole_set(open_image_folder(roots, root, {"cat", "dog"}), {4, 4, 3}))),
              ElementsAre(1));
  EXPECT_THAT(error_of([&] { open_image_folder(roots, root, {"cat", "dogs"}); }), HasSubstr("the class \"dog\""));
  write_photos(root, 2);
  EXPECT_THAT(error_of([&] { open_image_folder(roots, root); }), HasSubstr("2 images outside any class folder"));
}

TEST_F(Data, ADamagedPhotoIsReplacedInTrainingAndLeftOutOfValidation) {
  for (const char* name : {"a", "b", "c", "d"}) write_photos(root / name, 1);
  truncate_photo(root / "b/000.png");
  const auto set = open_image_folder(roots, root);
  const Batch validation = whole_set(set, {16, 16, 3});
  EXPECT_EQ(validation.count, 3);
  EXPECT_THAT(values_of<int32_t>(targets_of(validation)), ElementsAre(0, 2, 3, 0));
  EXPECT_EQ(packed(images_of(validation)), noise(768, 0) + noise(768, 0) + noise(768, 0) + std::string(768, '\0'));

  Loader loader(Subset(set), {.transform = {16, 16, 3}, .batch = 4});
  const Batch& training = loader.next();
  EXPECT_EQ(training.count, 4);
  EXPECT_THAT(values_of<int32_t>(targets_of(training)), ElementsAre(0, testing::Ne(1), 2, 3));
  EXPECT_EQ(training.skipped.at(0).path, root / "b/000.png");

  fs::remove(root / "c/000.png");
  EXPECT_THAT(whole_set(set, {16, 16, 3}).skipped,
              testing::Contains(testing::FieldsAre(root / "c/000.png", "it is gone")));
}

TEST_F(Data, TruncationIsFoundWhereverTheCropFalls) {
  const Transform small_crop{.height = 8, .width = 8, .channels = 3, .crop_scale = {{0.01, 0.02}}};
  for (const bool progressive : {false, true}) {
    const std::string whole = jpeg_file(200, 200, {.progressive = progressive});
    write_file(root / "cut", whole.substr(0, whole.size() - 100));
    write_file(root / "whole", whole);
    write_file(root / "trailer", whole + "what some phones append");
    for (uint64_t seed = 0; seed < 5; ++seed) {
      EXPECT_EQ(error_of([&] { render(root / "cut", small_crop, seed); }), "it is truncated");
      EXPECT_EQ(render(root / "trailer", small_crop, seed), render(root / "whole", small_crop, seed));
    }
  }
}

TEST_F(Data, AHugeImageIsRefusedFromItsHeader) {
  std::string file = jpeg_file(8, 8);
  file.replace(file.find("\xff\xc0") + 5, 4, "\x4e\x20\x4e\x20");
  write_file(root / "huge", file);
  EXPECT_THAT(error_of([&] { render(root / "huge", {8, 8, 3}); }), HasSubstr("20000 x 20000 pixels"));
}

TEST_F(Data, AHugeExifChunkIsRefusedBeforeItIsAllocated) {
  constexpr size_t kSignatureAndHeader = 33;
  write_photos(root / "a", 1);
  write_file(root / "huge", roots.open(root / "a/000.png").read_all().insert(kSignatureAndHeader, "\x25\1\1\1eXIf"));
  EXPECT_THAT(error_of([&] { render(root / "huge", {8, 8, 3}); }), HasSubstr("claims 620822785 bytes"));
}

TEST_F(Data, DecodingPartOfAJpegMatchesDecodingAll) {
  write_file(root / "jpeg", jpeg_file(643, 483));
  write_file(root / "png", png_file(643, 483, packed(render(root / "jpeg", {483, 643, 3}))));
  for (uint64_t seed = 0; seed < 20; ++seed) {
    const Transform large{.height = 130, .width = 130, .channels = 3, .crop_scale = {{0.05, 0.5}}};
    EXPECT_EQ(render(root / "jpeg", large, seed), render(root / "png", large, seed));
    const Transform shrunk{.height = 24, .width = 24, .channels = 3, .crop_scale = {{0.05, 1}}};
    EXPECT_LT(difference(render(root / "jpeg", shrunk, seed), render(root / "png", shrunk, seed)).second, 1.5);
  }
}

TEST_F(Data, CropsAndFlipsApplyToTheUprightImage) {
  const Transform transform{.height = 20, .width = 30, .channels = 3, .crop_scale = {{0.2, 0.4}}, .flip = 0.5};
  for (uint8_t orientation = 1; orientation <= 8; ++orientation) {
    write_file(root / "turned", with_orientation(orientation < 5 ? jpeg_file(90, 70) : jpeg_file(70, 90), orientation));
    ASSERT_EQ(open_image(roots.open(root / "turned"))->header().orientation, orientation);
    write_file(root / "upright", png_file(90, 70, packed(render(root / "turned", {70, 90, 3}))));
    for (uint64_t seed = 0; seed < 6; ++seed) {
      EXPECT_LE(difference(render(root / "turned", transform, seed), render(root / "upright", transform, seed)).first,
                1);
    }
  }
}

// The expected values are from Pillow's Image.resize.
TEST_F(Data, ResizingMatchesPillow) {
  std::string image;
  for (int y = 0; y < 9; ++y) {
    for (int x = 0; x < 13; ++x) image += static_cast<char>(x * x * 7 + y * y * y * 3 + x * y * 11);
  }
  const auto set = idx(idx_file({1, 9, 13}, image), idx_file({1}, "a"));
  const auto expect = [&](Interpolation filter, const Pixels& shrunk, const Pixels& grown_row) {
    // Resized to 7 x 5, of which the centre crop keeps 4 x 4.
    const Batch small =
        whole_set(set, {.height = 4, .width = 4, .channels = 1, .interpolation = filter, .crop_pct = 0.8});
    EXPECT_LE(difference(values_of<uint8_t>(images_of(small)), shrunk).first, 1);
    const Pixels large = values_of<uint8_t>(images_of(whole_set(set, {18, 18, 1, 0, filter})));
    EXPECT_LE(difference({&large[9 * 18], &large[10 * 18]}, grown_row).first, 1);
  };
  expect(Interpolation::kBilinear, {143, 159, 113, 117, 153, 98, 84, 106, 148, 124, 148, 112, 96, 109, 124, 140},
         {87, 60, 101, 145, 193, 181, 107, 101, 164, 165, 106, 114, 190, 206, 160, 118, 81, 94});
  expect(Interpolation::kBicubic, {151, 169, 111, 115, 158, 90, 76, 108, 151, 119, 156, 104, 91, 111, 125, 141},
         {69, 31, 84, 148, 223, 204, 90, 85, 187, 188, 89, 97, 213, 236, 168, 108, 57, 80});
}

TEST_F(Data, LosslessFormatsKeepEveryPixelWhereAlphaIsDropped) {
  const std::string rgba = noise(40 * 50 * 4, 1);
  std::string rgb;
  for (size_t i = 0; i < rgba.size(); i += 4) rgb += rgba.substr(i, 3);
  write_file(root / "png", png_file(40, 50, rgb));
  write_file(root / "webp", webp_file(40, 50, rgb));
  stbi_write_bmp((root / "bmp").c_str(), 40, 50, 4, rgba.data());
  write_tiff(root / "strips", 40, 50, rgba, Layout::kStrips);
  write_tiff(root / "tiles", 40, 50, rgba, Layout::kTiles);
  const Transform cropped = without_alpha({.height = 9, .width = 9, .channels = 3, .crop_scale = {{0.05, 0.3}}});
  for (const char* name : {"webp", "bmp", "strips", "tiles"}) {
    SCOPED_TRACE(name);
    EXPECT_EQ(packed(render(root / name, without_alpha({50, 40, 3}))), rgb);
    for (uint64_t seed = 0; seed < 5; ++seed) {
      EXPECT_EQ(render(root / name, cropped, seed), render(root / "png", cropped, seed));
    }
    truncate_photo(root / name);
    EXPECT_THAT(error_of([&] { render(root / name, cropped); }), HasSubstr("truncated"));
  }
}

TEST_F(Data, ATransparentGifPixelShowsTheBackgroundOrKeepsItsColour) {
  const std::string gif =
      packed<uint8_t>({71,  73, 70, 56, 57, 97, 2, 0,  1, 0, 129, 0, 0, 200, 100, 50, 1, 2, 3, 0, 0, 0, 0, 0, 0, 33,
                       249, 4,  1,  0,  0,  0,  0, 44, 0, 0, 0,   0, 2, 0,   1,   0,  0, 8, 5, 0, 1, 4, 8, 8, 0, 59});
  write_file(root / "gif", gif);
  EXPECT_THAT(render(root / "gif", {1, 2, 3}), ElementsAre(255, 255, 255, 1, 2, 3));
  EXPECT_THAT(render(root / "gif", without_alpha({1, 2, 3})), ElementsAre(200, 100, 50, 1, 2, 3));
  for (size_t length = 6; length < gif.size() - 1; ++length) {
    write_file(root / "gif", gif.substr(0, length));
    EXPECT_EQ(error_of([&] { render(root / "gif", {1, 2, 3}); }), "it is truncated") << length;
  }
}

TEST_F(Data, AListOfPhotosNamesEachFileThatItCannotRead) {
  write_photos(root / "inner", 2);
  write_photos(root, 2);
  write_file(root / "empty.jpg", "");
  write_file(root / "notes.txt", "not a photo");
  truncate_photo(root / "000.png");
  const std::vector<fs::path> files{root / "000.png",       root / "001.png",       root / "empty.jpg",
                                    root / "inner/000.png", root / "inner/001.png", root / "gone.jpg"};
  const Batch batch = whole_set(open_photos(roots, files), {16, 16, 3});
  EXPECT_EQ(batch.count, 3);
  EXPECT_THAT(values_of<int32_t>(targets_of(batch)), ElementsAre(1, 3, 4, 0, 0, 0));
  EXPECT_EQ(packed(images_of(batch)).substr(0, 2 * 768), noise(768, 1) + noise(768, 0));
  using testing::FieldsAre;
  EXPECT_THAT(batch.skipped,
              ElementsAre(FieldsAre(files[0].string(), "it is truncated"), FieldsAre(files[2].string(), "it is empty"),
                          FieldsAre(files[5].string(), HasSubstr("No such file"))));
}

TEST_F(Data, CostlyImagesArePlannedOnceAndTakeTurns) {
  write_photos(root / "a", 14);
  write_file(root / "a/large.jpg", jpeg_file(1000, 1000, {.progressive = true}));
  fs::copy(root / "a/large.jpg", root / "a/large too.jpg");
  const auto set = open_image_folder(roots, root);
  const int64_t costly = Renderer::bytes(open_image(roots.open(root / "a/large.jpg"))->header());
  EXPECT_GT(costly, 3'000'000);
  EXPECT_GT(set->bytes() + set->reader_bytes({8, 8, 3}, 1), costly);
  EXPECT_LT(set->bytes() + set->reader_bytes({8, 8, 3}, 2), 2 * costly);
  const Batch alone = whole_set(set, {8, 8, 3});
  Loader loader(Subset(set), {.transform = {8, 8, 3}, .batch = 16, .threads = 2});
  for (int epoch = 0; epoch < 3; ++epoch) EXPECT_EQ(images_of(loader.next()), images_of(alone));
}

TEST_F(Data, ACostlyPhotoIsPlannedForHoweverLateItComes) {
  write_photos(root / "a", 1);
  for (int index = 0; index < 10'100; ++index)
    fs::create_hard_link(root / "a/000.png", root / fmt::format("a/{}.png", index));
  write_file(root / "z/late.jpg", jpeg_file(2600, 2600, {.progressive = true}));
  const auto set = scan("image_folder", root, [](ScanRequest& request) { request.threads = 2; });
  EXPECT_GT(set->bytes() + set->reader_bytes({8, 8, 3}, 1), 2600 * 2600 * 3);
  EXPECT_EQ(Loader(Subset(set, {10'101}), {.transform = {8, 8, 3}, .training = false}).next().count, 1);
}

class SharedFormats : public testing::Test {
 protected:
  void SetUp() override {
    const char* shared = std::getenv("TRAIND_SHARED");
    folder = fs::path(shared == nullptr ? "" : shared) / "data/formats";
    if (!fs::exists(folder)) GTEST_SKIP() << "needs data/formats in $TRAIND_SHARED";
  }

  fs::path folder;
};

// The mean of each channel over the top left `width` x `height`.
std::vector<double> corner_means(const Pixels& pixels, int64_t pitch, int64_t width, int64_t height) {
  std::vector<double> means(3);
  for (int64_t y = 0; y < height; ++y) {
    for (int64_t i = 0; i < width * 3; ++i)
      means[i % 3] += pixels[y * pitch * 3 + i] / static_cast<double>(width * height);
  }
  return means;
}

TEST_F(SharedFormats, EveryImageReadsAsInPillow) {
  std::ifstream table(folder / "expected.tsv");
  int checked = 0;
  std::string line;
  for (std::getline(table, line); std::getline(table, line);) {
    std::string name;
    int64_t width = 0;
    int64_t height = 0;
    std::vector<double> whole(3);
    std::vector<double> corner(3);
    std::istringstream(line) >> name >> width >> height >> whole[0] >> whole[1] >> whole[2] >> corner[0] >> corner[1] >>
        corner[2];
    SCOPED_TRACE(name);
    const Pixels pixels = render(folder / name, without_alpha({height, width, 3}));
    const auto near = [](const std::vector<double>& means) {
      return testing::Pointwise(testing::DoubleNear(0.5), means);
    };
    if (line.find("clips 16-bit grey") != std::string::npos) {
      whole.assign(3, std::stod(line.substr(line.rfind(' '))));  // The table's better value.
    } else {
      EXPECT_THAT(corner_means(pixels, width, std::max<int64_t>(width / 2, 1), std::max<int64_t>(height / 2, 1)),
                  near(corner));
    }
    EXPECT_THAT(corner_means(pixels, width, width, height), near(whole));
    ++checked;
  }
  EXPECT_GT(checked, 150);
}

}  // namespace
}  // namespace traind
