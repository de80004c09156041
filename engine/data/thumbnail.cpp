#include "engine/data/thumbnail.h"

#include <algorithm>
#include <array>
#include <vector>

#include "engine/data/overlay.h"
#include "engine/data/photo_set.h"

namespace traind {
namespace {

constexpr std::array<int64_t, 4> kSides{128, 96, 64, 32};
constexpr std::array kQualities{80, 55, 35, 20};
constexpr int64_t kChannels = 3;

bool has_pixels(const Dataset& dataset) {
  if (!dataset.info().schema.has_image()) return false;
  const TensorType& image = dataset.info().schema.image();
  return image.dtype == DType::kU8 && image.shape.rank() == 3;
}

Transform squashed_to(int64_t height, int64_t width, const Decoding& decoding) {
  return {
      .height = height, .width = width, .channels = kChannels, .crop_mode = CropMode::kSquash, .decoding = decoding};
}

// Keeps the image's shape, and gives its longer side this length.
Transform fitted_to(int64_t side, const Dataset& dataset, int64_t index, const Decoding& decoding) {
  const Shape& stored = dataset.info().schema.image().shape;
  int64_t height = stored[0];
  int64_t width = stored[1];
  if (const auto* photos = dynamic_cast<const PhotoSet*>(&dataset)) {
    height = photos->traits(index).height;
    width = photos->traits(index).width;
  }
  const int64_t longer = std::max(height, width);
  if (longer == 0) return squashed_to(side, side, decoding);
  const auto scaled = [&](int64_t extent) { return std::max<int64_t>((extent * side + longer / 2) / longer, 1); };
  return squashed_to(scaled(height), scaled(width), decoding);
}

// Empty if the file is damaged.
std::vector<uint8_t> render(const Dataset& dataset, int64_t index, const Transform& transform) {
  const std::vector<Field>& fields = dataset.info().schema.fields;
  std::vector<std::vector<uint8_t>> tensors;
  tensors.reserve(fields.size());
  std::vector<uint8_t> pixels(transform.elements());
  Sample sample;
  for (const Field& field : fields) {
    const int64_t bytes = field.role == Role::kMask ? transform.extents().count() : field.type.bytes();
    sample.add(field.name, std::span(field.role == Role::kImage ? pixels : tensors.emplace_back(bytes)));
  }
  Random unused({0});
  if (dataset.reader(transform)->read(index, unused, sample)) pixels.clear();
  return pixels;
}

}  // namespace

std::string make_thumbnail(const Dataset& dataset, int64_t index, const Decoding& decoding, int64_t most_bytes) {
  if (!has_pixels(dataset)) return {};
  for (const int64_t side : kSides) {
    const Transform transform = fitted_to(side, dataset, index, decoding);
    const Picture picture{transform.height, transform.width, render(dataset, index, transform)};
    if (picture.pixels.empty()) break;
    for (const int quality : kQualities) {
      std::string jpeg = encode_jpeg(picture, quality);
      if (std::ssize(jpeg) <= std::min(most_bytes, kMostThumbnailBytes)) return jpeg;
    }
  }
  return {};
}

int64_t thumbnail_making_bytes(const Dataset& dataset) {
  if (!has_pixels(dataset)) return 0;
  const Transform largest = squashed_to(kSides.front(), kSides.front(), {});
  // The pixels, a mask, and a JPEG whose string grows by doubling.
  return dataset.reader_bytes(largest, 1) + dataset.info().schema.bytes() + 4 * largest.elements();
}

}  // namespace traind
