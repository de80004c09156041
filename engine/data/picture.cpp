#include "engine/data/picture.h"

#include <libexif/exif-data.h>

#include <algorithm>
#include <array>
#include <new>
#include <string_view>

#include "base/error.h"

namespace traind {
namespace {

using namespace std::string_view_literals;

constexpr int64_t kMaxPixels = 200'000'000;
constexpr int64_t kMaxSide = 65'500;

struct Format {
  std::string_view name;
  size_t offset;
  std::string_view signature;
  // Null for one that is only recognised.
  std::unique_ptr<Picture> (*open)(File) = nullptr;
};

constexpr std::array<Format, 8> kFormats{{
    {"JPEG", 0, "\xff\xd8\xff", open_jpeg},
    {"PNG", 0, "\x89PNG", open_png},
    {"WebP", 8, "WEBP"},
    {"GIF", 0, "GIF8"},
    {"BMP", 0, "BM"},
    {"TIFF", 0, "II*\0"sv},
    {"TIFF", 0, "MM\0*"sv},
    {"HEIF or AVIF", 4, "ftyp"},
}};

const Format* format_of(const File& file) {
  std::array<char, 12> start{};
  file.read_at(0, std::as_writable_bytes(std::span(start).first(std::min<int64_t>(start.size(), file.size()))));
  const auto* found = std::ranges::find_if(kFormats, [&](const Format& format) {
    return std::string_view(start.data() + format.offset, format.signature.size()) == format.signature;
  });
  return found == kFormats.end() ? nullptr : found;
}

}  // namespace

bool is_picture(const File& file) {
  const Format* format = format_of(file);
  return format != nullptr && format->open != nullptr;
}

std::unique_ptr<Picture> open_picture(File file) {
  const Format* format = format_of(file);
  if (format == nullptr) fail(ErrorCode::kDataLoss, "it is neither a JPEG nor a PNG image");
  if (format->open == nullptr) {
    fail(ErrorCode::kDataLoss, "{} images are not supported yet; convert it to JPEG or PNG", format->name);
  }
  std::unique_ptr<Picture> picture = format->open(std::move(file));
  const Picture::Header& header = picture->header();
  if (header.width * header.height > kMaxPixels || std::max(header.width, header.height) > kMaxSide) {
    fail(ErrorCode::kDataLoss, "it has {} x {} pixels, and the limit is {} megapixels and {} a side", header.width,
         header.height, kMaxPixels / 1'000'000, kMaxSide);
  }
  return picture;
}

int exif_orientation(std::span<const uint8_t> exif) {
  const std::unique_ptr<ExifData, void (*)(ExifData*)> data(exif_data_new(), exif_data_unref);
  if (!data) throw std::bad_alloc();
  exif_data_unset_option(data.get(), EXIF_DATA_OPTION_FOLLOW_SPECIFICATION);
  exif_data_load_data(data.get(), exif.data(), exif.size());
  const ExifEntry* entry = exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
  if (entry == nullptr || entry->format != EXIF_FORMAT_SHORT || entry->size < 2) return 1;
  const int orientation = exif_get_short(entry->data, exif_data_get_byte_order(data.get()));
  return orientation >= 1 && orientation <= 8 ? orientation : 1;
}

void fail_truncated() { fail(ErrorCode::kDataLoss, "it is truncated"); }

}  // namespace traind
