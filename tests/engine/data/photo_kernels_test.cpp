// Our JPEG decoder against libjpeg, and resizing against doubles, with each instruction set that this processor has.

#include <hwy/targets.h>

#include "engine/data/bands.h"
#include "engine/data/jpeg_kernels.h"
#include "engine/data/resample.h"
#include "tests/engine/data/fixture.h"
#include "tests/engine/data/jpeg_files.h"

namespace traind {
namespace {

template <typename Check>
void for_each_instruction_set(Check check) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    check();
  }
  hwy::SetSupportedTargetsForTest(0);
}

Pixels decode_with_libjpeg(const std::string& file) {
  jpeg_error_mgr errors{};
  jpeg_decompress_struct jpeg{.err = jpeg_std_error(&errors)};
  errors.emit_message = [](j_common_ptr, int) {};
  jpeg_create_decompress(&jpeg);
  jpeg_mem_src(&jpeg, reinterpret_cast<const uint8_t*>(file.data()), file.size());
  jpeg_read_header(&jpeg, TRUE);
  jpeg_start_decompress(&jpeg);
  const size_t pitch = size_t{jpeg.output_width} * jpeg.output_components;
  Pixels pixels(pitch * jpeg.output_height);
  while (jpeg.output_scanline < jpeg.output_height) {
    JSAMPROW row = &pixels[jpeg.output_scanline * pitch];
    jpeg_read_scanlines(&jpeg, &row, 1);
  }
  jpeg_destroy_decompress(&jpeg);
  return pixels;
}

// Counts the rows of the window that differ from those of the whole image.
int64_t wrong_rows(const fs::path& path, const Pixels& whole, const Image::Window& window) {
  const std::unique_ptr<Image> image = open_image(File::open(path, O_RDONLY));
  image->start(window);
  int64_t wrong = 0;
  for (int64_t y = window.top; y < window.top + window.height; ++y) {
    const uint8_t* expected = &whole[3 * (y * image->header().width + window.left)];
    wrong += std::equal(expected, expected + 3 * window.width, image->next_row()) ? 0 : 1;
  }
  image->finish();
  return wrong;
}

// Whether our decoder gets through the file without the help of libjpeg.
bool is_decoded_by_us(const fs::path& path) {
  const std::unique_ptr<Image> image = open_image(File::open(path, O_RDONLY));
  const BandLayout layout = BandLayout::of(image->header(), 1);
  Pixels band(layout.bytes());
  return !layout.is_packed() &&
         error_of([&] { image->read_planes()->read(layout.count() - 1, 0, layout.width, band.data()); }) == "no error";
}

using JpegDecoding = Data;

TEST_F(JpegDecoding, AnyWindowHasTheBitsOfLibjpeg) {
  for (uint64_t seed = 0; seed < 150; ++seed) {
    Random random({seed});
    const int most = seed % 25 == 0 ? 400 : 70;  // The large ones take several reads.
    const int width = 5 + random.below(most);
    const int height = 1 + random.below(most);
    const std::string file = jpeg_file(width, height,
                                       {.across = seed % 3 == 0 ? 1 : 2,
                                        .down = seed % 3 == 2 ? 2 : 1,
                                        .quality = std::array{20, 75, 95, 100}[random.below(4)],
                                        .noise = std::array{0.0, 0.02, 1.0}[random.below(3)],
                                        .restart_interval = std::array{0, 0, 1, 3, 50}[random.below(5)],
                                        .optimised = random.below(2) == 0,
                                        .seed = seed});
    write_file(root / "jpeg", seed % 4 == 0 ? file + "a trailer" : file);
    const Pixels whole = decode_with_libjpeg(file);
    SCOPED_TRACE(seed);
    for_each_instruction_set([&] {
      EXPECT_EQ(is_decoded_by_us(root / "jpeg"), has_jpeg_kernels());
      EXPECT_EQ(wrong_rows(root / "jpeg", whole, {.width = width, .height = height}), 0);
      for (int part = 0; part < 4; ++part) {
        const int64_t left = random.below(width);
        const int64_t top = random.below(height);
        const Image::Window window{.left = left,
                                   .width = 1 + random.below(width - left),
                                   .top = top,
                                   .height = 1 + random.below(height - top)};
        EXPECT_EQ(wrong_rows(root / "jpeg", whole, window), 0);
      }
    });
  }
}

TEST_F(JpegDecoding, RealPhotosHaveTheBitsOfLibjpeg) {
  const char* shared = std::getenv("TRAIND_SHARED");
  const fs::path data = fs::path(shared == nullptr ? "" : shared) / "data";
  if (!fs::exists(data / "pets")) GTEST_SKIP() << "needs data/pets in $TRAIND_SHARED";
  int checked = 0;
  for (const char* folder : {"pets/val", "formats"}) {
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(data / folder)) {
      if (!entry.is_regular_file() || !is_image(File::open(entry, O_RDONLY)) || !is_decoded_by_us(entry)) continue;
      const Image::Header header = open_image(File::open(entry, O_RDONLY))->header();
      const Pixels whole = decode_with_libjpeg(File::open(entry, O_RDONLY).read_all());
      EXPECT_EQ(wrong_rows(entry, whole, {.width = header.width, .height = header.height}), 0) << entry;
      ++checked;
    }
  }
  EXPECT_GT(checked, 200);
}

TEST_F(JpegDecoding, LibjpegTakesOverWhereTheDataIsIrregular) {
  const std::string file = jpeg_file(90, 100, {.noise = 0.05, .restart_interval = 4});
  const size_t marker = file.find("\xff\xd5");
  const std::string out_of_turn = std::string(file).replace(marker, 2, "\xff\xd6");
  const std::string with_extra_bytes = std::string(file).insert(marker, "extra");
  const std::string with_early_end = file.substr(0, marker) + "\xff\xd9";
  for (const std::string& damaged : {out_of_turn, with_extra_bytes, with_early_end}) {
    write_file(root / "jpeg", damaged);
    EXPECT_FALSE(is_decoded_by_us(root / "jpeg"));
    EXPECT_EQ(wrong_rows(root / "jpeg", decode_with_libjpeg(damaged), {.width = 90, .height = 100}), 0);
  }
}

// Under a sanitizer, this also shows that nothing is read or written out of bounds.
TEST_F(JpegDecoding, AnyDamageGivesPixelsOrAReasonToSkip) {
  const std::array files{jpeg_file(50, 40, {.noise = 0.3}), jpeg_file(33, 40, {.down = 1, .restart_interval = 2})};
  int skipped = 0;
  for (uint64_t seed = 0; seed < 1000; ++seed) {
    Random random({seed});
    std::string file = files[seed % 2];
    for (int count = 0; count < 3; ++count) file[random.below(std::ssize(file))] = static_cast<char>(random.next());
    write_file(root / "jpeg", file);
    if (damage_in({}, [&] { render(root / "jpeg", {.height = 8, .width = 8, .channels = 3, .crop_pct = 0.5}); })) {
      ++skipped;
    }
  }
  EXPECT_THAT(skipped, AllOf(testing::Gt(0), testing::Lt(500)));
}

// Pillow's filter along one line, in doubles.
double filtered(Interpolation interpolation, Interval crop, int64_t outputs, int64_t output, const Pixels& line) {
  const double scale = crop.length / outputs;
  double sum = 0;
  double total = 0;
  for (int64_t input = 0; input < std::ssize(line); ++input) {
    const double x = std::abs(input + 0.5 - crop.start - (output + 0.5) * scale) / std::max(scale, 1.0);
    const double cubic = x < 1 ? 1.5 * x * x * x - 2.5 * x * x + 1 : -0.5 * x * x * x + 2.5 * x * x - 4 * x + 2;
    const double weight = interpolation == Interpolation::kBilinear ? std::max(1 - x, 0.0) : x < 2 ? cubic : 0;
    sum += weight * line[input];
    total += weight;
  }
  return std::clamp(sum / total, 0.0, 255.0);
}

TEST(Resampling, EachPassRoundsTheExactResult) {
  for (uint64_t seed = 0; seed < 120; ++seed) {
    Random random({seed});
    const int64_t inputs = 1 + random.below(seed % 10 == 0 ? 3000 : 100);
    const int64_t outputs = 1 + random.below(50);
    const double length = random.uniform(1, inputs);
    const Interval crop{random.uniform(0, inputs - length), length};
    const Interpolation interpolation = seed % 2 == 0 ? Interpolation::kBilinear : Interpolation::kBicubic;
    const bool is_fixed = seed % 3 != 0;
    const Filter filter(interpolation, crop, inputs, outputs, is_fixed ? Arithmetic::kFixedPoint : Arithmetic::kFloat);
    const double most_error = 0.5 + (is_fixed ? 0.05 : 0.001);  // Rounding to a level, and that of the weights.
    Pixels row(3 * (inputs + 1) + kRowSlack);
    for (uint8_t& value : row) value = random.next();
    std::array<Pixels, 3> lines;
    for (int64_t index = 0; index < 3 * inputs; ++index) lines[index % 3].push_back(row[index]);
    // Down, each pixel of the row stands for a row of one pixel.
    std::vector<const uint8_t*> rows;
    for (int64_t input = filter.begin; input <= filter.end; ++input) rows.push_back(&row[3 * input]);

    SCOPED_TRACE(seed);
    for_each_instruction_set([&] {
      Pixels across(3 * outputs + kRowSlack);
      RowResampler(filter).resample({rows.front(), rows.back()}, across.data());
      for (int64_t output = 0; output < outputs; ++output) {
        Pixels down(3 + kRowSlack);
        resample_down(filter, output, &rows[filter.firsts[output]], 3, down.data());
        for (int channel = 0; channel < 3; ++channel) {
          const double exact = filtered(interpolation, crop, outputs, output, lines[channel]);
          ASSERT_NEAR(down[channel], exact, most_error);
          ASSERT_NEAR(across[3 * output + channel], exact, most_error);
        }
      }
    });
  }
}

}  // namespace
}  // namespace traind
