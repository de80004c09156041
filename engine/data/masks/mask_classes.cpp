#include "engine/data/masks/mask_classes.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/error.h"
#include "engine/data/masks/strays.h"
#include "engine/data/parallel.h"
#include "engine/data/remote_scan.h"
#include "engine/data/volumes/cache.h"

namespace traind {
namespace {

// Fewer are counted faster than the result could be saved.
constexpr int64_t kLeastPixelsToRemember = int64_t{1} << 24;
// With more strays than this, other sets will have yet others, so they are not listed one by one.
constexpr size_t kMostStraysToList = 8;
// Copies of a count, in the cache's text, in the totals and in their maps.
constexpr int64_t kBytesPerCount = 8 * sizeof(LabelCount);

std::vector<Census> take_censuses(std::span<StoredCase> cases, const Source& source, const VolumeOptions& options) {
  std::vector<Census> masks(cases.size());
  const auto take_missing = [&] {
    std::vector<bool> is_wanted(cases.size());
    for (size_t index = 0; index < cases.size(); ++index) {
      is_wanted[index] = masks[index].counts.empty() && !cases[index].damage();
    }
    FilesAhead files(source, std::ssize(cases),
                     [&](int64_t index) { return is_wanted[index] ? cases[index].labels_path() : ""; });
    for_each_index(std::ssize(cases), options.threads, [&](int64_t index) {
      files.reach(index);
      if (is_wanted[index]) masks[index] = cases[index].take_census();
    });
    return serialise(masks);
  };
  int64_t pixels = 0;
  uint64_t key = 0;
  for (const StoredCase& one : cases) {
    pixels += one.stored_voxels();
    key = hash_of(fmt::format("{} {}", one.first_stamp().bytes, one.first_stamp().version), key);
  }
  if (pixels >= kLeastPixelsToRemember) {
    CacheHold hold(options.cache, CacheKind::kVolumes);
    masks = parse_censuses(remembered(hold, std::to_string(key), "census", take_missing));
    masks.resize(cases.size());
  }
  take_missing();  // Only a damaged mask itself tells what is wrong with it.
  return masks;
}

// "130 (5 pixels), 233 (4 pixels)".
std::string list_counts(std::span<const LabelCount> counts) {
  std::vector<std::string> texts;
  for (const LabelCount& one : counts.first(std::min(counts.size(), kMostStraysToList))) {
    texts.push_back(fmt::format("{} ({} pixel{})", label_text(one.label), one.pixels, one.pixels == 1 ? "" : "s"));
  }
  return fmt::format("{}{}", fmt::join(texts, ", "), counts.size() > texts.size() ? " and more" : "");
}

// What the palettes of a set's masks say of the indices that are used.
struct Palettes {
  explicit Palettes(std::span<const Census> masks) {
    for (const Census& mask : masks) {
      for (const LabelCount& count : mask.counts) {
        if (!mask.traits.is_indexed) {
          others.insert(count.label);
        } else if (count.colour == 0) {
          has_repeats = true;
        } else {
          colours[count.label].insert(count.colour);
          indices[count.colour].insert(count.label);
        }
      }
    }
  }

  static bool has_several(const std::pair<const Label, std::set<Label>>& entry) { return entry.second.size() > 1; }
  bool has_index_of_two_colours() const { return std::ranges::any_of(colours, has_several); }
  bool has_colour_of_two_indices() const { return std::ranges::any_of(indices, has_several); }

  // Whether the palettes only store colours or greys, as they do once a program has made the files smaller.
  bool mean_colours() const {
    if (indices.empty() || has_repeats) return false;
    if (has_colour_of_two_indices() || !std::ranges::all_of(others, is_number_label)) return true;
    const auto is_in_others = [&](const auto& entry) { return others.contains(as_number(entry.first)); };
    return std::ranges::all_of(indices, is_in_others);
  }

  std::map<Label, std::set<Label>> colours;
  std::map<Label, std::set<Label>> indices;
  // Whether an index that is used has no colour of its own.
  bool has_repeats = false;
  // The labels of the masks that have no palette.
  std::set<Label> others;
};

class ClassChooser {
 public:
  ClassChooser(std::span<StoredCase> cases, const StoredCase::Context& context)
      : cases_(cases),
        options_(context.options),
        folder_(context.folder.string()),
        masks_(take_censuses(cases, *context.source, options_)),
        palettes_(masks_) {}

  SetClasses choose(const DatasetJson& description) {
    SetClasses set{.labels = given_labels(options_, description)};
    LabelMap& map = set.labels;
    for (const Census& mask : masks_) set.bytes += int64_t{sizeof(Census)} + std::ssize(mask.counts) * kBytesPerCount;
    if (std::ranges::all_of(cases_, [](const StoredCase& one) { return one.damage().has_value(); })) return set;

    std::string_view whose = options_.is_training_set ? "data.labels lacks" : "the job's classes lack";
    if (map.classes.empty() && !description.classes.empty()) {
      map = named_labels(description, map.ignored);
      whose = "dataset.json lacks";
    }
    if (map.classes.empty()) map = fit(options_.labels_of_weights, map.ignored).value_or(map);
    if (map.classes.empty()) map = find_classes(map.ignored, set.warnings);
    if (options_.is_training_set && !map.names_background() && lacks_black(map)) map.add_zero_to_background();
    const std::set<int> present = require_listed(map, whose);
    set.has_foreground = std::ranges::any_of(present, [&](int index) { return map.is_foreground(index); });
    if (options_.is_training_set) add_palette(map);
    set.names = map.names();
    return set;
  }

 private:
  const std::string& path_of(size_t index) const { return cases_[index].labels_path(); }

  // The counts of a mask that the map has no class for. Those of a palette go by colour if the map's labels do.
  std::vector<LabelCount> unlisted(size_t index, const LabelMap& map, std::set<int>& present) const {
    const Census& mask = masks_[index];
    const std::vector<std::optional<int>> classes = classes_of(mask, map, path_of(index));
    const bool has_colours = std::ranges::any_of(map.values(), is_colour_label);
    std::vector<LabelCount> counts;
    for (size_t at = 0; at < classes.size(); ++at) {
      if (classes[at]) {
        present.insert(*classes[at]);
        continue;
      }
      LabelCount& count = counts.emplace_back(mask.counts[at]);
      if (count.colour != 0 && has_colours) count.label = count.colour;
    }
    return counts;
  }

  bool lacks_black(const LabelMap& map) const {
    std::set<int> present;
    const auto is_black = [](const LabelCount& one) {
      return as_number(one.label) == 0 || one.label == kTransparentLabel;
    };
    for (size_t index = 0; index < masks_.size(); ++index) {
      if (std::ranges::any_of(unlisted(index, map, present), is_black)) return true;
    }
    return false;
  }

  // The map, if the masks have all of its classes and no others.
  std::optional<LabelMap> fit(LabelMap map, const std::vector<Label>& ignored) const {
    if (map.classes.empty() || (!ignored.empty() && ignored != map.ignored)) return std::nullopt;
    std::set<int> present;
    try {
      for (size_t index = 0; index < masks_.size(); ++index) {
        if (!unlisted(index, map, present).empty()) return std::nullopt;
      }
    } catch (const Error&) {
      return std::nullopt;  // Its palette is another.
    }
    if (!map.ignored.empty()) present.erase(kIgnoredClass);
    return present.size() == map.classes.size() ? std::optional(map) : std::nullopt;
  }

  // The masks as if all were of one kind, and without what is ignored.
  std::vector<Census> comparable(const std::vector<Label>& ignored, bool by_colour) const {
    const LabelMap ignoring{.ignored = ignored};
    const auto is_visible = [](Label label) { return label != 0 && label != kTransparentLabel; };
    // Transparent pixels are background, and so are black ones, unless black is all that was painted.
    const bool is_black_paint = palettes_.colours.empty() && std::ranges::none_of(palettes_.others, is_visible);
    std::vector<Census> masks = masks_;
    for (Census& mask : masks) {
      std::erase_if(mask.counts, [&](const LabelCount& one) {
        if (!mask.traits.is_indexed) return ignoring.class_of(one.label).has_value();
        return ignoring.listing(one.label) || (one.colour != 0 && ignoring.listing(one.colour));
      });
      for (LabelCount& one : mask.counts) {
        if (by_colour && one.colour != 0) one.label = as_number(one.colour);
        if (one.label == kTransparentLabel && !is_black_paint) one.label = 0;
      }
      mask.counts = totals_of({&mask, 1});  // Merges those that are now alike.
    }
    return masks;
  }

  // A class for each of the labels, which rise. Colours have no order, so without black the commonest is the
  // background.
  LabelMap map_of(std::vector<Label> labels, const std::vector<Label>& ignored) const {
    const bool has_colours = std::ranges::any_of(labels, is_colour_label);
    if (has_colours) std::ranges::transform(labels, labels.begin(), as_colour);
    LabelMap map = LabelMap::of(labels);
    map.ignored = ignored;
    map.sort();
    auto background = map.classes.begin();
    if (has_colours && !map.listing(as_colour(0)) && !map.listing(kTransparentLabel)) {
      std::map<Label, int64_t> pixels;
      for (const Census& mask : masks_) {
        for (const LabelCount& one : mask.counts)
          pixels[one.colour != 0 ? one.colour : as_colour(one.label)] += one.pixels;
      }
      background =
          std::ranges::max_element(map.classes, {}, [&](const auto& one) { return pixels[one.labels.front()]; });
    }
    background->name = kBackground;
    map.sort();
    return map;
  }

  LabelMap find_classes(const std::vector<Label>& ignored, std::vector<std::string>& warnings) const {
    const bool by_colour = palettes_.mean_colours();
    const std::vector<Census> masks = comparable(ignored, by_colour);
    std::vector<Label> labels = likely_classes(masks);
    if (labels.empty() || (labels.size() == 1 && (labels.front() != 0 || options_.needs_foreground))) {
      refuse_without_foreground(folder_, cases_.size());
    }
    if (std::ssize(labels) > kMaxVoxelClasses - (ignored.empty() ? 0 : 1)) {
      refuse(R"(the masks in {} have more values than the {} classes that there can be; if each object has its own, )"
             R"(set data.labels: "labels": {{"background": 0, "object": "~1"}})",
             folder_, kMaxVoxelClasses);
    }
    require_no_strays(masks, labels, ignored);
    require_no_jpeg(labels, ignored);
    if (!by_colour && palettes_.has_index_of_two_colours()) refuse_palettes(labels);
    if (labels.size() > 2 && labels.back() == UINT8_MAX && labels[labels.size() - 2] < std::ssize(labels) + 16) {
      warnings.push_back(
          fmt::format("255 is a class of its own in the masks of {}; if it marks what is not labelled, set "
                      "data.ignore_label to 255",
                      folder_));
    }
    const bool has_palettes_of_colours = by_colour && palettes_.others.empty();
    LabelMap map = map_of(
        is_number_label(labels.back()) ? choose_values(labels, ignored, options_.classes, folder_) : labels, ignored);
    // A grey's number could be taken for an index.
    for (LabelMap::Class& one : map.classes) {
      if (has_palettes_of_colours) one.labels.front() = as_colour(one.labels.front());
    }
    return map;
  }

  [[noreturn]] void refuse_palettes(const std::vector<Label>& indices) const {
    const auto& [index, colours] = *std::ranges::find_if(palettes_.colours, Palettes::has_several);
    const auto file_with = [&, index = index](Label colour) {
      const auto has_it = [&](const Census& mask) {
        return std::ranges::any_of(mask.counts,
                                   [&](const LabelCount& one) { return one.label == index && one.colour == colour; });
      };
      return path_of(std::ranges::find_if(masks_, has_it) - masks_.begin());
    };
    std::vector<Label> all_colours;
    all_colours.reserve(palettes_.indices.size());
    for (const auto& entry : palettes_.indices) all_colours.push_back(entry.first);
    refuse(
        "the palette's index {} is {} in {} and {} in {}; say in data.labels whether the indices are the classes, {}, "
        "or the colours, {}",
        index, label_text(*colours.begin()), file_with(*colours.begin()), label_text(*colours.rbegin()),
        file_with(*colours.rbegin()), map_of(indices, {}).line(), map_of(all_colours, {}).line());
  }

  void require_no_strays(std::vector<Census> masks, const std::vector<Label>& labels,
                         const std::vector<Label>& ignored) const {
    for (Census& mask : masks) {
      std::erase_if(mask.counts, [&](const LabelCount& one) { return std::ranges::binary_search(labels, one.label); });
    }
    const auto has_strays = [](const Census& mask) { return !mask.counts.empty(); };
    const auto first = std::ranges::find_if(masks, has_strays);
    if (first == masks.end()) return;
    const int64_t others = std::count_if(first + 1, masks.end(), has_strays);
    const LabelMap map = map_of(labels, ignored);
    refuse(
        "{} has values that look like strays: {}, beside the classes {}{}. {}Correct the masks, or set data.labels. If "
        "those values are classes, give each a name there; to count each with the nearest class, put this in `data`: "
        "{}",
        path_of(first - masks.begin()), list_counts(first->counts), fmt::join(texts_of(map.values()), ", "),
        others > 0 ? fmt::format("; so have {} more masks", others) : "",
        first->traits.is_lossy ? "Saving a mask as JPEG changes its values. " : "", settled(map, masks, true).line());
  }

  // Among values as close as 0, 1 and 2, its noise cannot be told from classes.
  void require_no_jpeg(const std::vector<Label>& labels, const std::vector<Label>& ignored) const {
    const auto lossy = std::ranges::find_if(masks_, [](const Census& mask) { return mask.traits.is_lossy; });
    if (lossy == masks_.end()) return;
    LabelMap map = map_of(labels, ignored);
    for (LabelMap::Class& one : map.classes) one.labels.front() |= kAndNearest;
    refuse(
        "{} is saved as JPEG, which changes values, so some of these may be strays: {}. Save the masks as PNG, or list "
        "the true classes in data.labels, as with this in `data`: {}",
        path_of(lossy - masks_.begin()), list_counts(lossy->counts), map.line());
  }

  static std::vector<std::string> texts_of(const std::vector<Label>& labels) {
    std::vector<std::string> texts(labels.size());
    std::ranges::transform(labels, texts.begin(), label_text);
    return texts;
  }

  // The map with a class for all that `rest` counts.
  static LabelMap settled(LabelMap map, std::span<const Census> rest, bool are_strays) {
    const std::vector<Label> values = map.values();
    std::vector<LabelCount> strays = totals_of(rest);
    const bool is_noise = std::ranges::any_of(rest, [](const Census& mask) {
      return !mask.counts.empty() && (mask.traits.is_lossy || mask.traits.is_partial);
    });
    const auto is_class = [&](const LabelCount& one) {
      return !are_strays && !is_noise && !is_stray_beside(one, values);
    };
    for (const LabelCount& one : strays) {
      if (is_class(one)) map.classes.push_back({label_text(one.label), {one.label}});
    }
    std::erase_if(strays, is_class);
    if (is_noise || strays.size() > kMostStraysToList) {
      for (LabelMap::Class& one : map.classes) one.labels.front() |= kAndNearest;
      return map;
    }
    for (const LabelCount& one : strays) map.classes[likeliest_class(one, values)].labels.push_back(one.label);
    return map;
  }

  // Returns the classes that occur.
  std::set<int> require_listed(const LabelMap& map, std::string_view whose) const {
    std::set<int> present;
    std::vector<Census> rest(masks_.size());
    for (size_t index = 0; index < masks_.size(); ++index)
      rest[index] = {unlisted(index, map, present), masks_[index].traits};
    const auto first = std::ranges::find_if(rest, [](const Census& mask) { return !mask.counts.empty(); });
    if (first == rest.end()) return present;
    refuse(
        "{} has labels that {}: {}. Correct the masks, give a value that is not labelled in data.ignore_label, or set "
        "data.labels, as with this in `data`: {}",
        path_of(first - rest.begin()), whose, list_counts(first->counts), settled(map, rest, false).line());
  }

  // Where all masks share a palette, each class lists its indices and their colours, so predicted masks get it too.
  void add_palette(LabelMap& map) const {
    if (!palettes_.others.empty() || palettes_.has_repeats || palettes_.has_index_of_two_colours() ||
        palettes_.has_colour_of_two_indices()) {
      return;
    }
    LabelMap whole = map;
    for (size_t index = 0; index < masks_.size(); ++index) {
      const std::vector<std::optional<int>> classes = classes_of(masks_[index], map, path_of(index));
      for (size_t at = 0; at < classes.size(); ++at) {
        const int owner = classes[at].value_or(kIgnoredClass);
        if (owner >= std::ssize(map.classes)) continue;
        for (const Label label : {masks_[index].counts[at].label, masks_[index].counts[at].colour}) {
          const std::optional<int> listed = whole.listing(label);
          if (listed && listed != owner) return;
          if (!listed) whole.classes[owner].labels.push_back(label);
        }
      }
    }
    map = std::move(whole);
  }

  const std::span<StoredCase> cases_;
  const VolumeOptions& options_;
  const std::string folder_;
  const std::vector<Census> masks_;
  const Palettes palettes_;
};

}  // namespace

SetClasses classes_of_images(std::span<StoredCase> cases, const StoredCase::Context& context,
                             const DatasetJson& description) {
  return ClassChooser(cases, context).choose(description);
}

}  // namespace traind
