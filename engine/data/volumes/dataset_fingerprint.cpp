#include "engine/data/volumes/dataset_fingerprint.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <sstream>

#include "engine/data/parallel.h"
#include "engine/data/volumes/cache.h"
#include "engine/data/volumes/sidedness.h"

namespace traind {
namespace {

// Raise it when the same cases would give other measurements.
constexpr int kVersion = 2;

// What is read at the most, unless one case has more: ten and eight of KiTS19's scans.
constexpr int64_t kMostLabelVoxels = int64_t{1} << 29;
constexpr int64_t kMostImageValues = int64_t{3} << 27;
constexpr int64_t kMostCases = 256;
// Each thread holds a plane and a decoder.
constexpr int kMostThreads = 4;
// Over all cases and channels.
constexpr int64_t kForegroundValues = int64_t{1} << 18;
// A smaller sample is measured faster than the result could be saved.
constexpr int64_t kLeastVoxelsToRemember = int64_t{1} << 22;

// A case that is read.
struct SampledCase {
  int64_t index = 0;
  int64_t voxels = 0;
  // Some of its foreground voxels, along the turned axes.
  std::vector<Extent> spots;
};

int64_t voxels_of(const std::vector<SampledCase>& cases) {
  return std::transform_reduce(cases.begin(), cases.end(), int64_t{0}, std::plus(), std::mem_fn(&SampledCase::voxels));
}

// As many as have `most_voxels` together, at even steps, and at least one.
std::vector<SampledCase> spread(std::vector<SampledCase> cases, int64_t most_voxels) {
  const auto place_of = [&](int64_t i, int64_t count) { return (2 * i + 1) * std::ssize(cases) / (2 * count); };
  int64_t count = std::min(std::ssize(cases), kMostCases);
  for (; count > 1; --count) {
    int64_t voxels = 0;
    for (int64_t i = 0; i < count; ++i) voxels += cases[place_of(i, count)].voxels;
    if (voxels <= most_voxels) break;
  }
  std::vector<SampledCase> chosen(count);
  for (int64_t i = 0; i < count; ++i) chosen[i] = std::move(cases[place_of(i, count)]);
  return chosen;
}

// Where a voxel of a grid of `extent` is once the grid has been turned.
Extent turned(const Extent& voxel, const Extent& extent, const Turn& turn) {
  Extent result = turn.permuted(voxel);
  for (int axis = 0; axis < 3; ++axis) {
    if (turn.flipped[axis]) result[axis] = extent[turn.from[axis]] - 1 - result[axis];
  }
  return result;
}

// Shows a case's labels to `sides`, and draws its spots by reservoir sampling. False if they are damaged.
bool read_labels(const VolumeSet& set, int64_t most_spots, SampledCase& one, Sidedness& sides) {
  const float classes = set.info().outputs;
  const Spacing spacing = set.stored_grid(one.index)->spacing;
  Random random({0});
  int64_t seen = 0;
  return set.read_stored_classes(one.index, [&](const StoredPlane& plane) {
    sides.add(plane, spacing);
    const int64_t columns = plane.layout.stored()[2];
    for (int64_t i = 0; i < std::ssize(plane.values); ++i) {
      if (plane.values[i] == 0 || plane.values[i] >= classes) continue;
      const int64_t place = ++seen <= most_spots ? seen - 1 : static_cast<int64_t>(random.uniform(0, seen));
      if (place >= most_spots) continue;
      if (seen <= most_spots) one.spots.emplace_back();
      const Extent voxel = plane.layout.stored({plane.index, i / columns, i % columns});
      one.spots[place] = turned(voxel, plane.layout.extent, plane.turn);
    }
  });
}

// Of finite values.
struct Totals {
  void add(std::span<const float> values) {
    Totals part;
    for (const float value : values) {
      if (!std::isfinite(value)) continue;
      ++part.count;
      part.sum += value;
      part.squares += double{value} * value;
      part.least = std::min(part.least, value);
      part.most = std::max(part.most, value);
      part.air += std::abs(value + 1000) <= kBand;
      part.between += std::abs(value + 450) <= kBand;
      part.tissue += std::abs(value) <= kBand;
    }
    add(part);
  }

  void add(const Totals& other) {
    count += other.count;
    sum += other.sum;
    squares += other.squares;
    least = std::min(least, other.least);
    most = std::max(most, other.most);
    air += other.air;
    between += other.between;
    tissue += other.tissue;
  }

  double mean() const { return count > 0 ? sum / count : 0; }
  double deviation() const { return least < most ? std::sqrt(std::max(squares / count - mean() * mean(), 1e-30)) : 1; }
  // CT has a peak for air and one for tissue. Other signed values, such as phases, have no dip between the two.
  bool are_hounsfield_units() const { return std::min(air, tissue) > std::max(count / 20, 2 * between); }

  static constexpr float kBand = 125;

  int64_t count = 0;
  double sum = 0;
  double squares = 0;
  float least = std::numeric_limits<float>::max();
  float most = std::numeric_limits<float>::lowest();
  // The values within kBand of -1000, -450 and 0.
  int64_t air = 0;
  int64_t between = 0;
  int64_t tissue = 0;
};

struct ChannelValues {
  Totals all;
  std::vector<float> foreground;
};

// Where the spots are in a channel of the plane's file, rising.
std::vector<int64_t> offsets_of(const std::vector<Extent>& spots, const StoredPlane& plane) {
  const VolumeLayout& layout = plane.layout;
  const Extent extent = plane.turn.permuted(layout.extent);
  const Turn back = plane.turn.inverse();
  std::vector<int64_t> offsets;
  for (const Extent& spot : spots) {
    const auto [index, row, column] = layout.stored(turned(spot, extent, back));
    offsets.push_back(index * layout.plane_voxels() + row * layout.stored()[2] + column);
  }
  std::ranges::sort(offsets);
  return offsets;
}

// Empty if the image is damaged.
std::vector<ChannelValues> read_image(const VolumeSet& set, const SampledCase& one, int64_t count) {
  std::vector<ChannelValues> channels(count);
  std::vector<std::vector<int64_t>> offsets(count);
  const bool is_whole = set.read_stored_image(one.index, [&](const StoredPlane& plane) {
    ChannelValues& channel = channels[plane.channel];
    std::vector<int64_t>& spots = offsets[plane.channel];
    if (plane.index == 0) spots = offsets_of(one.spots, plane);
    channel.all.add(plane.values);
    const int64_t first = plane.index * std::ssize(plane.values);
    const int64_t end = first + std::ssize(plane.values);
    for (auto spot = std::ranges::lower_bound(spots, first); spot != spots.end() && *spot < end; ++spot) {
      if (const float value = plane.values[*spot - first]; std::isfinite(value)) channel.foreground.push_back(value);
    }
  });
  if (!is_whole) channels.clear();
  return channels;
}

Intensities intensities_of(ChannelValues values) {
  const Totals& all = values.all;
  std::vector<float>& sorted = values.foreground;
  std::ranges::sort(sorted);
  const auto percentile = [&](double share) { return sorted[std::lround(share * (std::ssize(sorted) - 1))]; };
  Intensities result{.is_ct = all.are_hounsfield_units(), .mean = all.mean(), .deviation = all.deviation()};
  Totals foreground;
  if (!sorted.empty() && percentile(0.005) < percentile(0.995)) {
    foreground.add(sorted);
    result.foreground_low = percentile(0.005);
    result.foreground_high = percentile(0.995);
  } else {
    foreground = all;
    result.foreground_low = all.count > 0 ? all.least : 0;
    result.foreground_high = all.least < all.most ? all.most : result.foreground_low + 1;
  }
  result.foreground_mean = foreground.mean();
  result.foreground_deviation = foreground.deviation();
  return result;
}

// What the voxels say, as the numbers that parse_measurements reads.
std::string measure(const VolumeSet& set, std::vector<SampledCase> cases, bool are_all) {
  const int64_t channels = set.info().schema.image().shape.back();
  const int64_t most_spots = std::max<int64_t>(kForegroundValues / (std::ssize(cases) * channels), 1);
  Sidedness sides(set.info().outputs);
  for (SampledCase& one : cases) {
    if (!read_labels(set, most_spots, one, sides)) one.spots.clear();
  }
  std::string text;
  // Nothing is known of a class that only the other cases have.
  const bool knows_all = are_all || sides.has_seen_all();
  for (int axis = 0; axis < 3; ++axis) {
    text += fmt::format("{:d} {}\n", !knows_all || sides.is_sided(axis), knows_all ? sides.thickness(axis) : 0);
  }

  const auto lacks_foreground = [](const SampledCase& one) { return one.spots.empty(); };
  if (!std::ranges::all_of(cases, lacks_foreground)) std::erase_if(cases, lacks_foreground);
  cases = spread(std::move(cases), kMostImageValues / channels);
  std::vector<std::vector<ChannelValues>> images(cases.size());
  for_each_index(std::ssize(cases), std::min(set.options().threads, kMostThreads),
                 [&](int64_t i) { images[i] = read_image(set, cases[i], channels); });
  std::erase_if(images, [](const auto& image) { return image.empty(); });
  for (int64_t channel = 0; channel < channels; ++channel) {
    ChannelValues values;
    for (const std::vector<ChannelValues>& image : images) {
      values.all.add(image[channel].all);
      std::ranges::copy(image[channel].foreground, std::back_inserter(values.foreground));
    }
    const Intensities one = intensities_of(std::move(values));
    text += fmt::format("{:d} {} {} {} {} {} {}\n", one.is_ct, one.mean, one.deviation, one.foreground_low,
                        one.foreground_high, one.foreground_mean, one.foreground_deviation);
  }
  return text;
}

void parse_measurements(const std::string& text, DatasetFingerprint& fingerprint) {
  std::istringstream numbers(text);
  for (int axis = 0; axis < 3; ++axis) numbers >> fingerprint.is_sided[axis] >> fingerprint.thickness[axis];
  for (Intensities one; numbers >> one.is_ct >> one.mean >> one.deviation >> one.foreground_low >>
                        one.foreground_high >> one.foreground_mean >> one.foreground_deviation;) {
    fingerprint.channels.push_back(one);
  }
}

// Such as "CT", "ct_arterial" or "CTA". Cone-beam CT is not calibrated, and "CBCT" does not count.
bool names_ct(std::string_view name) {
  constexpr std::array kWords{"ct", "cta", "ccta", "ctpa", "cect", "ncct", "hrct", "ldct"};
  return std::ranges::any_of(words_of(name), [&](const auto& word) { return std::ranges::count(kWords, word) > 0; });
}

}  // namespace

DatasetFingerprint take_fingerprint(const VolumeSet& set) {
  DatasetFingerprint fingerprint{.has_byte_images = set.has_byte_images()};
  std::vector<SampledCase> cases;
  for (int64_t index = 0; index < set.info().samples; ++index) {
    const std::optional<Geometry> grid = set.stored_grid(index);
    if (!grid) continue;
    fingerprint.cases.push_back({grid->extent, grid->spacing});
    cases.push_back({index, voxels_in(grid->extent)});
  }
  cases = spread(std::move(cases), kMostLabelVoxels);
  const bool are_all = cases.size() == fingerprint.cases.size();

  const auto measure_cases = [&] { return measure(set, cases, are_all); };
  if (voxels_of(cases) < kLeastVoxelsToRemember) {
    parse_measurements(measure_cases(), fingerprint);
  } else {
    std::string key = fmt::format("{} {}", kVersion, are_all);
    for (const SampledCase& one : cases) key += '\n' + set.stored_key(one.index);
    CacheHold hold(set.options().cache, CacheKind::kVolumes);
    parse_measurements(remembered(hold, key, "fingerprint", measure_cases), fingerprint);
  }

  const std::vector<std::string> names = set.channel_names();
  for (size_t channel = 0; channel < std::min(names.size(), fingerprint.channels.size()); ++channel) {
    // A name without a word, such as "0", says nothing.
    if (!words_of(names[channel]).empty()) fingerprint.channels[channel].is_ct = names_ct(names[channel]);
  }
  if (std::ranges::any_of(set.info().classes, names_a_side)) fingerprint.is_sided = {true, true, true};
  return fingerprint;
}

}  // namespace traind
