#include <fcntl.h>
#include <sys/stat.h>
#include <zlib.h>

#include <cstdio>
#include <numeric>
#include <set>
#include <sstream>

#include <jpeglib.h>

#include "engine/data/formats.h"
#include "engine/data/loader.h"
#include "engine/data/renderer.h"
#include "tests/engine/data/files.h"

namespace traind {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using Pixels = std::vector<uint8_t>;

template <typename T>
std::vector<T> values_of(const std::vector<std::byte>& bytes) {
  std::vector<T> values(bytes.size() / sizeof(T));
  std::ranges::copy(bytes, std::as_writable_bytes(std::span(values)).begin());
  return values;
}

Batch whole_set(const std::shared_ptr<const Dataset>& set, const Transform& transform) {
  return Loader(Subset(set), {.transform = transform, .batch = set->info().samples, .training = false}).next();
}

Pixels render(const fs::path& path, const Transform& transform, uint64_t seed = 0) {
  Pixels pixels(transform.elements());
  Random random({seed});
  Renderer(transform).render(*open_picture(File::open(path, O_RDONLY)), random, pixels);
  return pixels;
}

// The largest and the mean.
std::pair<int, double> difference(const Pixels& one, const Pixels& other) {
  EXPECT_EQ(one.size(), other.size());
  int largest = 0;
  double sum = 0;
  for (size_t i = 0; i < one.size(); ++i) {
    largest = std::max(largest, std::abs(one[i] - other[i]));
    sum += std::abs(one[i] - other[i]);
  }
  return {largest, sum / one.size()};
}

std::string jpeg_file(int width, int height, bool progressive = false) {
  jpeg_error_mgr errors{};
  jpeg_compress_struct jpeg{.err = jpeg_std_error(&errors)};
  jpeg_create_compress(&jpeg);
  std::string file(width * height * 3 + 4096, '\0');
  auto* buffer = reinterpret_cast<uint8_t*>(file.data());
  unsigned long size = file.size();
  jpeg_mem_dest(&jpeg, &buffer, &size);
  jpeg.image_width = width;
  jpeg.image_height = height;
  jpeg.input_components = 3;
  jpeg.in_color_space = JCS_RGB;
  jpeg_set_defaults(&jpeg);
  if (progressive) jpeg_simple_progression(&jpeg);
  jpeg_start_compress(&jpeg, TRUE);
  Pixels row(width * 3);
  for (int y = 0; y < height; ++y) {
    for (int i = 0; i < width * 3; ++i) row[i] = 128 + 100 * std::sin(i / 90.0 * (1 + i % 3)) * std::cos(y / 25.0);
    JSAMPROW rows = row.data();
    jpeg_write_scanlines(&jpeg, &rows, 1);
  }
  jpeg_finish_compress(&jpeg);
  jpeg_destroy_compress(&jpeg);
  return file.substr(0, size);
}

class Data : public testing::Test {
 protected:
  static fs::path created(const fs::path& folder) {
    fs::create_directory(folder);
    return folder;
  }

  std::shared_ptr<const Dataset> npy(const std::string& x, const std::string& y) {
    write_file(root / "x.npy", x);
    write_file(root / "y.npy", y);
    return open_npy(roots, root);
  }

  std::shared_ptr<const Dataset> idx(const std::string& images, const std::string& labels) {
    write_file(root / "a-images-idx3-ubyte", images);
    write_file(root / "a-labels-idx1-ubyte", labels);
    return open_idx(roots, root / "a-images-idx3-ubyte");
  }

  // Each sample's label is its index.
  std::shared_ptr<const Dataset> numbered(uint32_t count) {
    std::string labels(count, '\0');
    std::iota(labels.begin(), labels.end(), 0);
    return idx(idx_file({count, 6, 6}, noise(count * 36, 1)), idx_file({count}, labels));
  }

  std::string gzipped(const std::string& bytes) {
    const fs::path path = scratch.path / "gz";
    gzFile file = gzopen(path.c_str(), "wb");
    gzwrite(file, bytes.data(), bytes.size());
    gzclose(file);
    return File::open(path, O_RDONLY).read_all();
  }

  ScratchFolder scratch;
  fs::path root = created(scratch.path / "root");
  DataRoots roots{{root}};
};

TEST_F(Data, RootsRefuseWhatLiesOutsideOrIsNoFile) {
  write_file(scratch.path / "root-too/secret", "x");
  write_file(root / "a/inside", "y");
  fs::create_symlink(scratch.path / "root-too/secret", root / "a/out");
  fs::create_symlink("a/inside", root / "in");
  ASSERT_EQ(::mkfifo((root / "pipe").c_str(), 0600), 0);

  EXPECT_EQ(roots.open(root / "in").read_all(), "y");
  for (const char* path : {"../root-too/secret", "../root-too/absent", "a/out"}) {
    EXPECT_THAT(error_of([&] { roots.open(root / path); }), HasSubstr("outside the data roots")) << path;
  }
  EXPECT_THAT(error_of([&] { roots.list(root / "a"); }), HasSubstr("a/out leads outside"));
  EXPECT_THAT(error_of([&] { roots.open(root / "pipe"); }), HasSubstr("FIFO"));
  EXPECT_THAT(error_of([&] { roots.list(root); }), HasSubstr("FIFO"));
  EXPECT_THAT(error_of([&] { roots.open(root / "absent"); }), HasSubstr("No such file"));
}

TEST_F(Data, IdxReadsTheSamePlainOrGzipped) {
  const std::string images = idx_file({2, 1, 2}, packed<uint8_t>({0, 255, 255, 255}));
  const std::string labels = idx_file({2}, packed<uint8_t>({4, 1}));
  for (const auto& set : {idx(images, labels), idx(gzipped(images), gzipped(labels))}) {
    EXPECT_EQ(set->info().outputs, 5);
    EXPECT_DOUBLE_EQ(set->info().mean, 0.75);
    EXPECT_DOUBLE_EQ(set->info().deviation, std::sqrt(3.0) / 4);
    const Batch batch = whole_set(set, {1, 2, 1});
    EXPECT_THAT(values_of<uint8_t>(batch.inputs), ElementsAre(0, 255, 255, 255));
    EXPECT_THAT(values_of<int32_t>(batch.targets), ElementsAre(4, 1));
    EXPECT_THAT(values_of<uint8_t>(whole_set(set, {.height = 1, .width = 2, .channels = 3, .flip = 1}).inputs),
                ElementsAre(255, 255, 255, 0, 0, 0, 255, 255, 255, 255, 255, 255));
  }
}

TEST_F(Data, IdxRefusesFilesThatAreNotWhatTheyClaim) {
  const auto refusal = [&](const std::string& images) { return error_of([&] { idx(images, idx_file({2}, "ab")); }); };
  const std::string huge = idx_file({UINT32_MAX, UINT32_MAX, UINT32_MAX}, "");
  const std::string zipped = gzipped(idx_file({2, 30, 30}, noise(1800, 0)));
  EXPECT_THAT(refusal(""), HasSubstr("is empty"));
  EXPECT_THAT(refusal("<html>"), HasSubstr("not an idx file"));
  EXPECT_THAT(refusal(huge), HasSubstr("truncated"));
  EXPECT_THAT(refusal(gzipped(huge)), HasSubstr("truncated"));
  EXPECT_THAT(refusal(zipped.substr(0, 900)), HasSubstr("truncated"));
  EXPECT_THAT(refusal(idx_file({0, 2, 2}, "")), HasSubstr("holds no images"));
  EXPECT_THAT(refusal(idx_file({3, 1, 1}, "abc")), AllOf(HasSubstr("3 images"), HasSubstr("2 labels")));
}

TEST_F(Data, NpyBecomesChannelsLastFromEveryType) {
  const std::string label = npy_file("<i8", "(1,)", packed<int64_t>({7}));
  const std::vector<std::pair<std::string, std::string>> encodings{
      {"<f4", packed<float>({1, 2, 3, 4})},
      {"<f8", packed<double>({1, 2, 3, 4})},
      {"<f2", packed<uint16_t>({0x3c00, 0x4000, 0x4200, 0x4400})},
      {"|u1", packed<uint8_t>({1, 2, 3, 4})},
      {">i2", packed<uint8_t>({0, 1, 0, 2, 0, 3, 0, 4})}};
  for (const auto& [dtype, bytes] : encodings) {
    const auto set = npy(npy_file(dtype, "(1, 2, 1, 2)", bytes), label);
    EXPECT_EQ(set->info().outputs, 8);
    EXPECT_THAT(values_of<float>(whole_set(set, {1, 2, 2}).inputs), ElementsAre(1, 3, 2, 4)) << dtype;
    EXPECT_THAT(values_of<float>(whole_set(set, {.height = 1, .width = 2, .channels = 2, .flip = 1}).inputs),
                ElementsAre(2, 4, 1, 3));
  }
  const auto set = npy(npy_file("|u1", "(2, 1, 1, 1)", "ab"), npy_file("<f8", "(2, 2)", packed<double>({.5, 1, 2, 3})));
  EXPECT_THAT(values_of<float>(whole_set(set, {1, 1, 1}).targets), ElementsAre(.5, 1, 2, 3));
}

TEST_F(Data, NpyRefusalsNameTheCause) {
  const std::string x = npy_file("|u1", "(2, 1, 1, 2)", "abcd");
  const std::string y = npy_file("|u1", "(2,)", "ab");
  const auto refusal = [&](const std::string& xs, const std::string& ys) { return error_of([&] { npy(xs, ys); }); };
  EXPECT_THAT(refusal(npy_file("|u1", "(2, 1, 1, 2)", "abcd", "True"), y), HasSubstr("Fortran"));
  EXPECT_THAT(refusal(npy_file("<f4", "(99999999999, 99999999999, 9, 9)", ""), y), HasSubstr("truncated"));
  EXPECT_THAT(refusal(npy_file("<c8", "(2, 1, 1, 1)", ""), y), HasSubstr("'<c8'"));
  EXPECT_THAT(refusal(npy_file("|u1", "(2, 2)", "abcd"), y), HasSubstr("N,C,H,W"));
  EXPECT_THAT(refusal(x, npy_file("|u1", "(3,)", "abc")), HasSubstr("has 2 samples"));
  EXPECT_THAT(refusal(x, npy_file("|i1", "(2,)", "a\xff")), HasSubstr("sample 1 the label -1"));
  for (size_t length = 0; length < x.size(); ++length) EXPECT_THAT(refusal(x.substr(0, length), y), HasSubstr("x.npy"));
}

TEST_F(Data, EachEpochHasItsOwnOrderOfAllSamples) {
  Loader loader(Subset(numbered(100)), {.transform = {6, 6, 1}, .batch = 100, .shuffle = true});
  std::set<int32_t> firsts;
  for (int epoch = 0; epoch < 200; ++epoch) {
    const std::vector<int32_t> labels = values_of<int32_t>(loader.next().targets);
    EXPECT_EQ(std::set(labels.begin(), labels.end()).size(), 100);
    firsts.insert(labels[0]);
  }
  EXPECT_GT(firsts.size(), 75);  // 200 fair draws from 100 give about 87 different ones.
}

TEST_F(Data, BatchesDependOnNeitherThreadsNorTheStartingStep) {
  const Subset samples(numbered(23));
  LoaderOptions options{.transform = {.height = 4, .width = 4, .channels = 1, .crop_scale = {{0.3, 1}}, .flip = 0.5},
                        .batch = 5,
                        .shuffle = true};
  Loader single(samples, options);
  for (int step = 0; step < 10; ++step) {
    options.first_batch = step;
    options.threads = 1 + step % 4;
    Loader fresh(samples, options);
    const Batch& expected = single.next();
    const Batch& batch = fresh.next();
    EXPECT_EQ(batch.count, 5);
    EXPECT_EQ(batch.inputs, expected.inputs);
    EXPECT_EQ(batch.targets, expected.targets);
  }
}

TEST_F(Data, ValidationPadsItsLastBatch) {
  Loader loader(Subset(numbered(5)), {.transform = {6, 6, 1}, .batch = 3, .training = false, .threads = 2});
  for (int pass = 0; pass < 2; ++pass) {
    EXPECT_THAT(values_of<int32_t>(loader.next().targets), ElementsAre(0, 1, 2));
    const Batch& last = loader.next();
    EXPECT_EQ(last.count, 2);
    EXPECT_THAT(values_of<int32_t>(last.targets), ElementsAre(3, 4, 0));
  }
}

TEST_F(Data, ASplitPartitionsTheSetByItsSeed) {
  const auto set = make_synthetic(95, 10, 0);
  const auto members = [](const Subset& subset) {
    std::set<int64_t> indices;
    for (int64_t position = 0; position < subset.size(); ++position) indices.insert(subset[position]);
    return indices;
  };
  const Subset::Split split = Subset::split(set, 0.2, 1);
  std::set<int64_t> all = members(split.kept);
  all.merge(members(split.held_out));
  EXPECT_EQ(split.held_out.size(), 19);
  EXPECT_EQ(split.kept.size(), 76);
  EXPECT_EQ(all.size(), 95);
  EXPECT_EQ(members(Subset::split(set, 0.2, 1).held_out), members(split.held_out));
  EXPECT_NE(members(Subset::split(set, 0.2, 2).held_out), members(split.held_out));
}

TEST_F(Data, SyntheticNoiseHasUnitVariance) {
  const std::vector<float> values = values_of<float>(whole_set(make_synthetic(8, 10, 0), {33, 33, 3}).inputs);
  EXPECT_NEAR(std::accumulate(values.begin(), values.end(), 0.0) / values.size(), 0, 0.03);
  EXPECT_NEAR(std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / values.size(), 1, 0.03);
}

TEST_F(Data, AFolderScanFindsPhotosByContentAndIgnoresClutter) {
  write_photos(root / "dog/indoors", 2);
  write_file(root / "cat/png.JPEG", png_file(1, 1, "abc"));
  write_file(root / "cat/no extension", jpeg_file(8, 8));
  write_file(root / "cat/empty.jpg", "");
  write_file(root / "cat/new.webp", "RIFF....WEBPVP8 ");
  for (const char* clutter :
       {"cat/Thumbs.db", "cat/._a.jpg", "cat/notes.txt", "README", ".git/a.png", "__MACOSX/a.png"}) {
    write_file(root / clutter, "BMW");
  }
  const auto set = open_image_folder(roots, root);
  EXPECT_THAT(set->info().classes, ElementsAre("cat", "dog"));
  EXPECT_THAT(values_of<int32_t>(whole_set(set, {4, 4, 3}).targets), ElementsAre(0, 0, 1, 1));
  ASSERT_EQ(set->info().skipped.size(), 2);
  EXPECT_EQ(set->info().skipped[0].reason, "it is empty");
  EXPECT_THAT(set->info().skipped[1].reason, HasSubstr("WebP images are not supported"));
  EXPECT_TRUE(set->info().warnings.empty());
}

TEST_F(Data, ClassesMapByName) {
  EXPECT_THAT(error_of([&] { open_image_folder(roots, root); }), HasSubstr("has 0 images"));
  write_photos(root / "dog", 1);
  EXPECT_THAT(values_of<int32_t>(whole_set(open_image_folder(roots, root, {"cat", "dog"}), {4, 4, 3}).targets),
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
  EXPECT_THAT(values_of<int32_t>(validation.targets), ElementsAre(0, 2, 3, 0));
  EXPECT_EQ(packed(validation.inputs), noise(768, 0) + noise(768, 0) + noise(768, 0) + std::string(768, '\0'));

  Loader loader(Subset(set), {.transform = {16, 16, 3}, .batch = 4});
  const Batch& training = loader.next();
  EXPECT_EQ(training.count, 4);
  EXPECT_THAT(values_of<int32_t>(training.targets), ElementsAre(0, testing::Ne(1), 2, 3));
  EXPECT_EQ(training.skipped.at(0).path, root / "b/000.png");

  fs::remove(root / "c/000.png");
  EXPECT_THAT(error_of([&] { whole_set(set, {16, 16, 3}); }), HasSubstr("c/000.png"));
}

TEST_F(Data, TruncationIsFoundWhereverTheCropFalls) {
  const Transform small_crop{.height = 8, .width = 8, .channels = 3, .crop_scale = {{0.01, 0.02}}};
  for (const bool progressive : {false, true}) {
    const std::string whole = jpeg_file(200, 200, progressive);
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
    const Pixels exif{
        0xff, 0xe1, 0,    34, 'E', 'x', 'i', 'f', 0, 0, 'I',         'I', 42, 0, 8, 0, 0, 0,  // APP1 and TIFF headers.
        1,    0,    0x12, 1,  3,   0,   1,   0,   0, 0, orientation, 0,   0,  0, 0, 0, 0, 0};
    write_file(root / "turned", (orientation < 5 ? jpeg_file(90, 70) : jpeg_file(70, 90)).insert(2, packed(exif)));
    ASSERT_EQ(open_picture(roots.open(root / "turned"))->header().orientation, orientation);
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
    EXPECT_LE(difference(values_of<uint8_t>(small.inputs), shrunk).first, 1);
    const Pixels large = values_of<uint8_t>(whole_set(set, {18, 18, 1, 0, filter}).inputs);
    EXPECT_LE(difference({&large[9 * 18], &large[10 * 18]}, grown_row).first, 1);
  };
  expect(Interpolation::kBilinear, {143, 159, 113, 117, 153, 98, 84, 106, 148, 124, 148, 112, 96, 109, 124, 140},
         {87, 60, 101, 145, 193, 181, 107, 101, 164, 165, 106, 114, 190, 206, 160, 118, 81, 94});
  expect(Interpolation::kBicubic, {151, 169, 111, 115, 158, 90, 76, 108, 151, 119, 156, 104, 91, 111, 125, 141},
         {69, 31, 84, 148, 223, 204, 90, 85, 187, 188, 89, 97, 213, 236, 168, 108, 57, 80});
}

class SharedFormats : public testing::Test {
 protected:
  void SetUp() override {
    const char* shared = std::getenv("TRAIND_SHARED");
    folder = fs::path(shared == nullptr ? "" : shared) / "data/formats";
    if (!fs::exists(folder)) GTEST_SKIP() << "the sample images are not in $TRAIND_SHARED";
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

TEST_F(SharedFormats, EveryJpegAndPngReadsAsInPillow) {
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
    if (name.starts_with("other/")) {
      EXPECT_THAT(error_of([&] { render(folder / name, {8, 8, 3}); }), HasSubstr("not supported yet"));
      continue;
    }
    const Pixels pixels = render(folder / name, {height, width, 3});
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
  EXPECT_GT(checked, 100);
}

}  // namespace
}  // namespace traind
