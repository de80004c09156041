#include "engine/data/masks/census.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <unordered_map>

#include "base/error.h"
#include "engine/data/dataset.h"

namespace traind {
namespace {

constexpr size_t kMostWhileCounting = 4096;
// Of a mask that is mostly noise, and of any other.
constexpr size_t kMostOfNoise = 64;
constexpr size_t kMostKept = kMaxVoxelClasses + 1;

bool lies_between(Label before, Label label, Label after) {
  const auto is_between = [&](int shift, Label bits) {
    const auto part = [&](Label whole) { return (bits == UINT8_MAX ? as_colour(whole) : whole) >> shift & bits; };
    return part(label) >= std::min(part(before), part(after)) && part(label) <= std::max(part(before), part(after));
  };
  if (std::max({before, label, after}) <= kMaxLabelValue) return is_between(0, kMaxLabelValue);
  return is_between(0, UINT8_MAX) && is_between(8, UINT8_MAX) && is_between(16, UINT8_MAX);
}

class Counter {
 public:
  void add(std::span<const Label> row) {
    above_.resize(row.size(), -1);
    for (size_t start = 0, end = 0; start < row.size(); start = end) {
      const Label label = row[start];
      if (counts_.size() >= kMostWhileCounting) keep_commonest(kMostWhileCounting / 2);
      LabelCount& count = counts_.try_emplace(label, LabelCount{label}).first->second;
      for (end = start + 1; end < row.size() && row[end] == label; ++end) {
        count.inner += above_[end] == label && above_[end - 1] == label;
      }
      count.pixels += static_cast<int64_t>(end - start);
      ++count.runs;
      count.ramps += start > 0 && end < row.size() && lies_between(row[start - 1], label, row[end]);
    }
    std::ranges::copy(row, above_.begin());
  }

  void finish(Census& census) {
    const size_t thin = std::ranges::count_if(counts_, [](const auto& entry) { return entry.second.is_thin(); });
    keep_commonest(!census.traits.is_indexed && thin > kMostOfNoise ? kMostOfNoise : kMostKept);
    census.counts = all();
    std::ranges::sort(census.counts, {}, &LabelCount::label);
    census.traits.is_partial = has_dropped_;
  }

 private:
  std::vector<LabelCount> all() const {
    std::vector<LabelCount> counts;
    counts.reserve(counts_.size());
    for (const auto& [label, count] : counts_) counts.push_back(count);
    return counts;
  }

  void keep_commonest(size_t most) {
    if (counts_.size() <= most) return;
    std::vector<LabelCount> counts = all();
    std::ranges::sort(counts, std::greater(), [](const LabelCount& one) { return std::pair(one.pixels, one.label); });
    for (const LabelCount& rare : std::span(counts).subspan(most)) counts_.erase(rare.label);
    has_dropped_ = true;
  }

  std::unordered_map<Label, LabelCount> counts_;
  std::vector<Label> above_;
  bool has_dropped_ = false;
};

template <typename T>
void append(std::span<const T> values, std::string& to) {
  to.append(reinterpret_cast<const char*>(values.data()), values.size_bytes());
}

template <typename T>
void take(std::string_view& from, std::span<T> values) {
  from.remove_prefix(from.copy(reinterpret_cast<char*>(values.data()), values.size_bytes()));
}

// A mask of one bit a pixel may be thought of as 0 and 1.
Label white_in(const LabelMap& map) { return !map.class_of(UINT8_MAX) && map.listing(1) ? 1 : UINT8_MAX; }

std::optional<int> class_of_entry(const LabelCount& entry, const LabelMap& map, const std::string& file) {
  const std::optional<int> by_index = map.listing(entry.label);
  const std::optional<int> by_colour = entry.colour != 0 ? map.listing(entry.colour) : std::nullopt;
  if (by_index && by_colour && by_index != by_colour) {
    refuse(
        "in the palette of {}, the index {} has the colour {}, and the job's classes have these apart; in data.labels, "
        "give either indices or colours, or save all masks with one palette",
        file, entry.label, label_text(entry.colour));
  }
  if (by_index || by_colour) return by_index ? by_index : by_colour;
  const bool has_colours = std::ranges::any_of(map.values(), is_colour_label);
  return map.nearest(has_colours && entry.colour != 0 ? entry.colour : entry.label);
}

}  // namespace

Census take_census(const File& mask) {
  MaskRows rows(mask);
  const std::vector<Label>& palette = rows.palette();
  Census census{
      .traits = {.is_indexed = !palette.empty(), .is_bilevel = rows.is_bilevel(), .is_lossy = rows.is_lossy()}};
  Counter counter;
  for (int64_t y = 0; y < rows.height(); ++y) counter.add(rows.next());
  counter.finish(census);
  for (LabelCount& count : census.counts) {
    if (count.label >= std::ssize(palette)) continue;
    const Label colour = palette[count.label];
    if (std::ranges::find(palette, colour) - palette.begin() == count.label) count.colour = colour;
  }
  return census;
}

std::string serialise(std::span<const Census> censuses) {
  std::string bytes;
  for (const Census& census : censuses) {
    const size_t size = census.counts.size();
    append(std::span(&size, 1), bytes);
    append(std::span(&census.traits, 1), bytes);
    append(std::span(census.counts), bytes);
  }
  return bytes;
}

std::vector<Census> parse_censuses(std::string_view bytes) {
  std::vector<Census> censuses;
  while (!bytes.empty()) {
    Census& census = censuses.emplace_back();
    size_t size = 0;
    take(bytes, std::span(&size, 1));
    take(bytes, std::span(&census.traits, 1));
    census.counts.resize(std::min(size, kMostKept));
    take(bytes, std::span(census.counts));
  }
  return censuses;
}

std::vector<std::optional<int>> classes_of(const Census& census, const LabelMap& map, const std::string& file) {
  std::vector<std::optional<int>> classes(census.counts.size());
  const auto fill = [&](const auto& class_of) { std::ranges::transform(census.counts, classes.begin(), class_of); };
  if (!census.traits.is_indexed) {
    fill([&](const LabelCount& one) {
      return map.class_of(census.traits.is_bilevel && one.label != 0 ? white_in(map) : one.label);
    });
    return classes;
  }
  // A program that shrinks PNGs gives a grey mask a palette, in any order.
  const auto is_grey = [](const LabelCount& one) { return is_number_label(as_number(one.colour)); };
  const bool are_greys = std::ranges::all_of(census.counts, is_grey);
  fill([&](const LabelCount& one) -> std::optional<int> {
    if (one.colour == 0) return std::nullopt;
    const std::optional<int> listed = map.listing(one.colour);
    if (listed || !are_greys) return listed;
    // White that shows the index 1 of a mask of black and white is not the void 255.
    const std::optional<int> by_shade = map.listing(as_number(one.colour));
    const bool is_shown = by_shade == kIgnoredClass && census.counts.size() <= 2 && map.listing(one.label);
    return is_shown && one.label != 0 ? std::nullopt : by_shade;
  });
  if (std::ranges::all_of(classes, [](std::optional<int> one) { return one.has_value(); })) return classes;
  fill([&](const LabelCount& one) { return class_of_entry(one, map, file); });
  return classes;
}

MaskClasses::MaskClasses(const File& mask, const LabelMap& map)
    : name_(mask.path().string()), rows_(mask), finder_(map) {
  if (rows_.palette().empty() && !rows_.is_bilevel()) return;
  const Census census = take_census(mask);
  const std::vector<std::optional<int>> classes = classes_of(census, map, name_);
  for (size_t index = 0; index < classes.size(); ++index) {
    if (!classes[index]) refuse_unlisted(census.counts[index].label, name_);
    finder_.set(census.counts[index].label, *classes[index]);
  }
}

void MaskClasses::read(std::span<float> row) {
  std::ranges::transform(rows_.next(), row.begin(), [&](Label label) { return finder_.find(label, name_); });
}

}  // namespace traind
