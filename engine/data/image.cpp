#include "engine/data/image.h"

#include <libexif/exif-data.h>

#include <algorithm>
#include <array>
#include <new>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace traind {
namespace {

using namespace std::string_view_literals;

constexpr int64_t kMaxPixels = 200'000'000;
constexpr int64_t kMaxSide = 65'500;

struct Format {
  // How a file starts, where '.' stands for any byte.
  std::string_view signature;
  std::unique_ptr<Image> (*open)(File, Image::Use);
};

template <auto kOpen>
std::unique_ptr<Image> for_any_use(File file, Image::Use /*use*/) {
  return kOpen(std::move(file));
}

constexpr auto kFormats = std::to_array<Format>({
    {"\xff\xd8\xff", for_any_use<open_jpeg>},
    {"\x89PNG", open_png},
    {"RIFF....WEBP", for_any_use<open_webp>},
    {"GIF8.a", for_any_use<open_gif>},
    {"BM.............\0\0\0"sv, for_any_use<open_bmp>},
    {"II*\0"sv, open_tiff},
    {"MM\0*"sv, open_tiff},
    {"II+\0"sv, open_tiff},
    {"MM\0+"sv, open_tiff},
});
constexpr std::string_view kHeifSignature = "....ftyp";

std::string start_of(const File& file) {
  std::string start(std::min<int64_t>(file.size(), 18), '\0');
  file.read_at(0, std::as_writable_bytes(std::span(start)));
  return start;
}

bool matches(std::string_view start, std::string_view signature) {
  return std::ranges::equal(start.substr(0, signature.size()), signature,
                            [](char found, char wanted) { return wanted == '.' || found == wanted; });
}

const Format* format_of(std::string_view start) {
  const auto* found =
      std::ranges::find_if(kFormats, [&](const Format& format) { return matches(start, format.signature); });
  return found == kFormats.end() ? nullptr : found;
}

}  // namespace

bool is_image(const File& file) { return format_of(start_of(file)) != nullptr; }

std::unique_ptr<Image> open_image(File file, Image::Use use) {
  const std::string start = start_of(file);
  if (start.empty()) fail(ErrorCode::kDataLoss, "it is empty");
  if (matches(start, kHeifSignature)) {
    fail(ErrorCode::kDataLoss, "HEIF and AVIF images are not supported; convert it to JPEG or PNG");
  }
  const Format* format = format_of(start);
  if (format == nullptr) fail(ErrorCode::kDataLoss, "it is not a JPEG, PNG, WebP, TIFF, BMP or GIF image");
  std::unique_ptr<Image> image = format->open(std::move(file), use);
  check_extents(image->header());
  return image;
}

void check_extents(const Image::Header& header) {
  if (header.width <= 0 || header.height <= 0) fail(ErrorCode::kDataLoss, "it has no pixels");
  if (std::max(header.width, header.height) > kMaxSide || header.width * header.height > kMaxPixels) {
    fail(ErrorCode::kDataLoss, "it has {} x {} pixels, and the limit is {} megapixels and {} a side", header.width,
         header.height, kMaxPixels / 1'000'000, kMaxSide);
  }
}

int exif_orientation(std::span<const uint8_t> exif) {
  std::vector<uint8_t> block{'E', 'x', 'i', 'f', 0, 0};
  if (!exif.empty() && exif.front() == 'E') block.clear();
  std::ranges::copy(exif, std::back_inserter(block));
  const std::unique_ptr<ExifData, void (*)(ExifData*)> data(exif_data_new(), exif_data_unref);
  if (!data) throw std::bad_alloc();
  exif_data_unset_option(data.get(), EXIF_DATA_OPTION_FOLLOW_SPECIFICATION);
  exif_data_load_data(data.get(), block.data(), block.size());
  const ExifEntry* entry = exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
  if (entry == nullptr || entry->format != EXIF_FORMAT_SHORT || entry->size < 2) return 1;
  const int orientation = exif_get_short(entry->data, exif_data_get_byte_order(data.get()));
  return orientation >= 1 && orientation <= 8 ? orientation : 1;
}

void fail_truncated() { fail(ErrorCode::kDataLoss, "it is truncated"); }

}  // namespace traind
