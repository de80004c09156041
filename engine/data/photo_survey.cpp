#include "engine/data/photo_survey.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "engine/data/row_converter.h"

namespace traind {
namespace {

// A second or two of decoding.
constexpr int64_t kMostPhotos = 2048;
constexpr int64_t kMostPixels = 64'000'000;
constexpr int64_t kLeastPhotos = 8;

struct Sample {
  std::vector<int32_t> indices;
  bool is_whole = true;
};

Sample sample_of(const ImageFolder& photos, bool PhotoTraits::* trait) {
  struct Pick {
    int32_t turn;
    int32_t index;
    uint64_t rank;
  };
  std::vector<Pick> picks;
  for (int32_t index = 0; index < photos.info().samples; ++index) {
    if (photos.traits(index).*trait) picks.push_back({0, index, hash_of(photos.name(index))});
  }
  std::ranges::sort(picks, {}, &Pick::rank);
  std::vector<int32_t> turns(photos.info().outputs);
  for (Pick& pick : picks) pick.turn = turns[photos.class_of(pick.index)]++;
  std::ranges::sort(picks, {}, [](const Pick& pick) { return std::pair(pick.turn, pick.rank); });

  Sample sample;
  int64_t pixels = 0;
  for (const Pick& pick : picks) {
    const int64_t count = std::ssize(sample.indices);
    sample.is_whole = count < kLeastPhotos || (count < kMostPhotos && pixels < kMostPixels);
    if (!sample.is_whole) break;
    sample.indices.push_back(pick.index);
    pixels += int64_t{photos.traits(pick.index).width} * photos.traits(pick.index).height;
  }
  return sample;
}

// Calls read(picture) with each picture started. A damaged one is left for training to skip.
template <typename Read>
void read_each(const ImageFolder& photos, const Sample& sample, Read read) {
  for (const int32_t index : sample.indices) {
    damage_in({}, [&] {
      const std::unique_ptr<Picture> picture = open_picture(photos.open(index));
      picture->start({.width = picture->header().width});
      read(*picture);
    });
  }
}

class Histogram {
 public:
  void add(int32_t value) { ++counts_[value - INT16_MIN]; }
  int64_t total() const { return std::reduce(counts_.begin(), counts_.end()); }

  // The value with this many below it.
  int32_t at_rank(int64_t rank) const {
    int32_t value = INT16_MIN;
    while ((rank -= counts_[value - INT16_MIN]) >= 0) ++value;
    return value;
  }

 private:
  std::vector<int64_t> counts_ = std::vector<int64_t>(UINT16_MAX - INT16_MIN + 1);
};

// How far a photo's visible pixels are from each shade.
class Contrast {
 public:
  explicit Contrast(std::span<const uint8_t> shades) : shades_(shades), sums_(shades.size()) {}

  void add(const uint8_t* rgb, int opacity) {
    weight_ += opacity;
    most_opaque_ = std::max(most_opaque_, opacity);
    least_opaque_ = std::min(least_opaque_, opacity);
    const auto [darkest, lightest] = std::minmax({rgb[0], rgb[1], rgb[2]});
    for (size_t i = 0; i < shades_.size(); ++i)
      sums_[i] += opacity * std::max(lightest - shades_[i], shades_[i] - darkest);
  }

  int most_opaque() const { return most_opaque_; }
  bool is_lost_on(size_t shade) const {
    constexpr int kLeastDistance = 48;
    return least_opaque_ < UINT8_MAX && sums_[shade] < kLeastDistance * weight_;
  }

 private:
  std::span<const uint8_t> shades_;
  std::vector<int64_t> sums_;
  int64_t weight_ = 0;
  int most_opaque_ = 0;
  int least_opaque_ = UINT8_MAX;
};

}  // namespace

std::optional<PixelRange> measure_range(const ImageFolder& photos) {
  const Sample sample = sample_of(photos, &PhotoTraits::has_16_bits);
  if (sample.indices.empty()) return std::nullopt;
  Histogram values;
  read_each(photos, sample, [&](Picture& picture) {
    const Picture::Header& header = picture.header();
    for (int64_t y = 0; y < header.height; ++y) {
      const uint8_t* row = picture.next_row();
      for (int64_t x = 0; x < header.width; ++x) {
        for (int channel = 0; channel < header.channels; ++channel) {
          values.add(sample_at(header, row, x * header.bands() + channel));
        }
      }
    }
  });
  const int64_t last = values.total() - 1;
  if (last < 0) return std::nullopt;
  int32_t black = values.at_rank(0);
  int32_t white = values.at_rank(last);

  // A few hot or dead pixels must not press all the others into a few shades.
  constexpr int64_t kTailsOneIn = 200;
  constexpr int32_t kMostWidthsAway = 4;
  const int32_t low = values.at_rank(last / kTailsOneIn);
  const int32_t high = values.at_rank(last - last / kTailsOneIn);
  if (low < high) {
    black = std::max(black, low - kMostWidthsAway * (high - low));
    white = std::min(white, high + kMostWidthsAway * (high - low));
  }
  // The photos that were not read may go further.
  const int32_t margin = sample.is_whole ? 0 : (white - black) / 4;
  // An end that costs at most half of the shades is the usual one, so that ordinary photos look as a viewer shows them.
  black = black >= 0 && black <= white / 2 ? 0 : std::max(black - margin, INT16_MIN);
  white = black == 0 && white > INT16_MAX ? UINT16_MAX : std::min(white + margin, int32_t{UINT16_MAX});
  return black < white ? PixelRange{black, white} : PixelRange{0, 1};
}

uint8_t choose_background(const ImageFolder& photos, const std::optional<PixelRange>& range,
                          std::span<const uint8_t> shades) {
  const Sample sample = sample_of(photos, &PhotoTraits::has_alpha);
  std::vector<bool> hides(shades.size());
  std::optional<int> most_opaque;
  read_each(photos, sample, [&](Picture& picture) {
    const Picture::Header& header = picture.header();
    RowConverter converter(header, {std::nullopt, range}, header.width);
    Contrast contrast(shades);
    for (int64_t y = 0; y < header.height; ++y) {
      const uint8_t* row = picture.next_row();
      const std::span<const uint8_t> rgb = converter.to_rgb(row);
      for (int64_t x = 0; x < header.width; ++x) contrast.add(&rgb[3 * x], opacity_at(header, row, x));
    }
    for (size_t shade = 0; shade < shades.size(); ++shade) hides[shade] = hides[shade] || contrast.is_lost_on(shade);
    most_opaque = std::max(most_opaque.value_or(0), contrast.most_opaque());
  });
  constexpr int kFaint = 32;
  const bool is_common = !sample.is_whole || std::ssize(sample.indices) * 100 > photos.info().samples;
  if (is_common && most_opaque.value_or(kFaint) < kFaint) {
    refuse(
        "the photos with alpha, such as {}, are all but transparent, so their last band may be no alpha; set "
        "data.alpha "
        "to \"drop\" to leave it out, or to \"white\" to read it as alpha",
        photos.name(sample.indices.front()));
  }
  return shades[std::find(hides.begin(), hides.end() - 1, false) - hides.begin()];
}

bool is_far_from(const ImageFolder& photos, double aspect) {
  constexpr double kFar = 1.9;  // A video's frame is still near a square.
  int64_t far = 0;
  for (int64_t index = 0; index < photos.info().samples; ++index) {
    const PhotoTraits photo = photos.traits(index);
    const double width = photo.height * aspect;
    if (photo.width > kFar * width || width > kFar * photo.width) ++far;
  }
  return far * 10 >= photos.info().samples;
}

}  // namespace traind
