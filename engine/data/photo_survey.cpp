#include "engine/data/photo_survey.h"

#include <algorithm>
#include <map>
#include <queue>

#include "base/error.h"
#include "engine/data/row_converter.h"

namespace traind {
namespace {

// A second or two of decoding.
constexpr int64_t kMostPhotos = 2048;
constexpr int64_t kMostPixels = 64'000'000;
constexpr int64_t kLeastPhotos = 8;

// A value is an outlier if it lies this many times the others' range beyond them.
constexpr int32_t kMostWidthsAway = 4;

struct Selection {
  std::vector<int32_t> indices;
  bool is_whole = true;
};

Selection sample_of(const PhotoSet& photos, bool (*has_trait)(PhotoTraits)) {
  struct Pick {
    int32_t turn;
    int32_t index;
    uint64_t rank;
  };
  std::vector<Pick> picks;
  for (int32_t index = 0; index < photos.info().samples; ++index) {
    if (has_trait(photos.traits(index))) picks.push_back({0, index, hash_of(photos.name(index))});
  }
  std::ranges::sort(picks, {}, &Pick::rank);
  std::vector<int32_t> turns(photos.info().outputs);
  for (Pick& pick : picks) pick.turn = turns[photos.class_of(pick.index)]++;
  std::ranges::sort(picks, {}, [](const Pick& pick) { return std::pair(pick.turn, pick.rank); });

  Selection sample;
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

// Calls read(index, image) with each image started. A damaged one is left for training to skip.
template <typename Read>
void read_each(const PhotoSet& photos, const Selection& sample, Read read) {
  for (const int32_t index : sample.indices) {
    damage_in({}, [&] {
      const std::unique_ptr<Image> image = open_image(photos.open(index));
      image->start({.width = image->header().width});
      read(index, *image);
    });
  }
}

// The least and the most of one photo's values, but for a few hot or dead pixels.
class Extremes {
 public:
  explicit Extremes(const Image::Header& header) {
    const int64_t pixels = header.width * header.height;
    kept_ = 1 + header.channels * std::min(pixels / 100, 2 + pixels / 10'000);
  }

  void add(int32_t value) {
    keep(least_, value);
    keep(most_negated_, -value);
  }
  std::optional<PixelRange> range() const {
    if (least_.empty()) return std::nullopt;
    return PixelRange{least_.top(), -most_negated_.top()};
  }

 private:
  void keep(std::priority_queue<int32_t>& smallest, int32_t value) const {
    if (std::ssize(smallest) == kept_) {
      if (value >= smallest.top()) return;
      smallest.pop();
    }
    smallest.push(value);
  }

  int64_t kept_;
  std::priority_queue<int32_t> least_;
  std::priority_queue<int32_t> most_negated_;
};

struct Values {
  // Each that occurs, in rising order.
  std::vector<int32_t> distinct;
  // What nine tenths of each class's photos stay within.
  PixelRange usual{UINT16_MAX, INT16_MIN};
};

// Passes over the values that lie outside `bounds`.
Values read_values(const PhotoSet& photos, const Selection& sample, PixelRange bounds) {
  std::vector<uint8_t> occurs(UINT16_MAX - INT16_MIN + 1);
  std::map<int32_t, std::vector<PixelRange>> by_class;
  read_each(photos, sample, [&](int32_t index, Image& image) {
    const Image::Header& header = image.header();
    Extremes extremes(header);
    for (int64_t y = 0; y < header.height; ++y) {
      const uint8_t* row = image.next_row();
      for (int64_t x = 0; x < header.width; ++x) {
        for (int channel = 0; channel < header.channels; ++channel) {
          const int32_t value = sample_at(header, row, x * header.bands() + channel);
          if (value < bounds[0] || value > bounds[1]) continue;
          occurs[value - INT16_MIN] = 1;
          extremes.add(value);
        }
      }
    }
    if (const auto range = extremes.range()) by_class[photos.class_of(index)].push_back(*range);
  });

  Values values;
  for (int32_t value = INT16_MIN; value <= UINT16_MAX; ++value) {
    if (occurs[value - INT16_MIN] != 0) values.distinct.push_back(value);
  }
  for (auto& [label, ranges] : by_class) {
    const size_t tenth = ranges.size() / 10;
    std::ranges::sort(ranges);
    values.usual[0] = std::min(values.usual[0], ranges[tenth][0]);
    std::ranges::sort(ranges, std::greater(), [](PixelRange range) { return range[1]; });
    values.usual[1] = std::max(values.usual[1], ranges[tenth][1]);
  }
  return values;
}

// Leaves out a single value that lies far beyond all the others, such as a scanner's padding or a map's "no data".
PixelRange without_fill_values(const std::vector<int32_t>& distinct) {
  const PixelRange all{distinct.front(), distinct.back()};
  if (distinct.size() < 3) return all;
  const PixelRange inner{distinct[1], distinct[distinct.size() - 2]};
  const auto is_far = [&](int32_t gap, int32_t other_gap) {
    return gap > kMostWidthsAway * (inner[0] < inner[1] ? inner[1] - inner[0] : other_gap);
  };
  const int32_t below = inner[0] - all[0];
  const int32_t above = all[1] - inner[1];
  return {is_far(below, above) ? inner[0] : all[0], is_far(above, below) ? inner[1] : all[1]};
}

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

std::optional<PixelRange> measure_range(const PhotoSet& photos) {
  const Selection sample = sample_of(photos, [](PhotoTraits traits) -> bool { return traits.has_16_bits; });
  if (sample.indices.empty()) return std::nullopt;
  Values values = read_values(photos, sample, {INT16_MIN, UINT16_MAX});
  if (values.distinct.empty()) return std::nullopt;
  const PixelRange all{values.distinct.front(), values.distinct.back()};
  auto [black, white] = without_fill_values(values.distinct);
  if (PixelRange{black, white} != all) values = read_values(photos, sample, {black, white});

  // A fill value stays well apart from the others.
  const int32_t gap = (white - black + 1) / 2;
  black = std::max(black - gap, all[0]);
  white = std::min(white + gap, all[1]);

  // A few pixels, or a few photos, must not press all the others into a few shades.
  if (const auto [low, high] = values.usual; low < high) {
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

uint8_t choose_background(const PhotoSet& photos, const std::optional<PixelRange>& range,
                          std::span<const uint8_t> shades) {
  const Selection sample = sample_of(photos, [](PhotoTraits traits) -> bool { return traits.has_alpha; });
  std::vector<bool> hides(shades.size());
  std::optional<int> most_opaque;
  read_each(photos, sample, [&](int32_t /*index*/, Image& image) {
    const Image::Header& header = image.header();
    RowConverter converter(header, {std::nullopt, range}, header.width);
    Contrast contrast(shades);
    for (int64_t y = 0; y < header.height; ++y) {
      const uint8_t* row = image.next_row();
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
        R"(data.alpha to "drop" to leave it out, or to "white" to read it as alpha)",
        photos.name(sample.indices.front()));
  }
  return shades[std::find(hides.begin(), hides.end() - 1, false) - hides.begin()];
}

bool is_far_from(int64_t width, int64_t height, double aspect) {
  constexpr double kFar = 1.9;  // A video's frame is still near a square.
  return width > kFar * height * aspect || height * aspect > kFar * width;
}

bool is_far_from(const PhotoSet& photos, double aspect) {
  struct Count {
    int32_t all = 0;
    int32_t far = 0;
  };
  std::vector<Count> by_class(photos.info().outputs);
  int64_t far = 0;
  for (int64_t index = 0; index < photos.info().samples; ++index) {
    Count& count = by_class[photos.class_of(index)];
    ++count.all;
    if (!is_far_from(photos.traits(index).width, photos.traits(index).height, aspect)) continue;
    ++count.far;
    ++far;
  }
  const auto is_mostly_far = [](Count count) { return count.far >= kLeastPhotos && count.far > count.all / 2; };
  return far * 10 >= photos.info().samples || std::ranges::any_of(by_class, is_mostly_far);
}

}  // namespace traind
