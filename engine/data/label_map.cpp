#include "engine/data/label_map.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"
#include "base/utf8.h"
#include "engine/data/cells.h"
#include "engine/data/dataset.h"

namespace traind {
namespace {

constexpr Label kGreyStep = 0x010101;
constexpr std::string_view kTransparent = "transparent";

// Calls visit(label, class) for all that the map lists.
template <typename Visit>
void for_each_label(const LabelMap& map, const Visit& visit) {
  for (int index = 0; index < std::ssize(map.classes); ++index) {
    for (const Label label : map.classes[index].labels) visit(label, index);
  }
  for (const Label label : map.ignored) visit(label, kIgnoredClass);
}

std::string json_of(Label label) {
  return label < kColourLabel ? label_text(label) : fmt::format("\"{}\"", label_text(label));
}

}  // namespace

Label as_number(Label label) {
  const Label shade = label & UINT8_MAX;
  return label == (kColourLabel | shade * kGreyStep) ? shade : label;
}

Label as_colour(Label label) { return label <= UINT8_MAX ? kColourLabel | label * kGreyStep : label; }

int32_t label_distance(Label one, Label other) {
  if (!is_colour_label(as_colour(one)) || !is_colour_label(as_colour(other)))
    return std::abs(as_number(one) - as_number(other));
  const auto apart = [&](int shift) {
    return std::abs((as_colour(one) >> shift & UINT8_MAX) - (as_colour(other) >> shift & UINT8_MAX));
  };
  return std::max({apart(0), apart(8), apart(16)});
}

std::string label_text(Label label) {
  const std::string mark = label == plain_label(label) ? "" : "~";
  if (is_colour_label(label)) return fmt::format("{}#{:06x}", mark, label & (kColourLabel - 1));
  return is_number_label(label) ? mark + std::to_string(plain_label(label)) : std::string(kTransparent);
}

std::optional<Label> parse_label(std::string_view text) {
  text = stripped(text);
  if (text == kTransparent) return kTransparentLabel;
  const Label mark = text.starts_with('~') ? kAndNearest : 0;
  if (mark != 0) text.remove_prefix(1);
  if (text.starts_with('#') && text.size() == std::string_view("#rrggbb").size()) {
    uint32_t colour = 0;
    const char* const end = text.data() + text.size();
    if (std::from_chars(&text[1], end, colour, 16).ptr != end) return std::nullopt;
    return mark | kColourLabel | static_cast<Label>(colour);
  }
  const std::optional<int64_t> number = parse_count(text);
  if (!number || *number > kMaxLabelValue) return std::nullopt;
  return mark | static_cast<Label>(*number);
}

LabelMap LabelMap::of(const LabelValues& values) {
  LabelMap map;
  for (const int32_t value : values) map.classes.push_back({label_text(value), {value}});
  return map;
}

void LabelMap::sort() {
  std::ranges::sort(classes, {}, [](const Class& one) {
    const Label first = plain_label(one.labels.front());
    return std::tuple(folded(one.name) != kBackground, first != kTransparentLabel, as_number(first), first);
  });
}

bool LabelMap::names_background() const { return !classes.empty() && folded(classes.front().name) == kBackground; }

void LabelMap::add_zero_to_background() {
  if (!names_background()) classes.insert(classes.begin(), Class{std::string(kBackground)});
  classes.front().labels.push_back(0);
}

std::vector<std::string> LabelMap::names() const {
  std::vector<std::string> all(classes.size());
  std::ranges::transform(classes, all.begin(), &Class::name);
  return all;
}

LabelValues LabelMap::values() const {
  LabelValues all(classes.size());
  std::ranges::transform(classes, all.begin(), [](const Class& one) { return plain_label(one.labels.front()); });
  return all;
}

std::optional<int> LabelMap::listing(Label label) const {
  std::optional<int> found;
  for_each_label(*this, [&](Label listed, int index) {
    if (plain_label(listed) == label) found = index;
  });
  return found;
}

std::optional<int> LabelMap::class_of(Label label) const {
  if (const std::optional<int> listed = listing(label)) return listed;
  if (label == kTransparentLabel) return class_of(0);
  const std::optional<int> found = listing(is_colour_label(label) ? as_number(label) : as_colour(label));
  return found ? found : nearest(label);
}

std::optional<int> LabelMap::nearest(Label label) const {
  std::optional<int> found;
  int32_t least = INT32_MAX;
  for_each_label(*this, [&](Label listed, int index) {
    if (listed == plain_label(listed) || label_distance(plain_label(listed), label) >= least) return;
    least = label_distance(plain_label(listed), label);
    found = index;
  });
  return found;
}

std::string LabelMap::line() const {
  std::vector<std::string> entries;
  for (const auto& [name, labels] : classes) {
    std::vector<std::string> texts(labels.size());
    std::ranges::transform(labels, texts.begin(), json_of);
    entries.push_back(fmt::format("{}: {}", nlohmann::json(valid_utf8(name)).dump(),
                                  texts.size() == 1 ? texts.front() : fmt::format("[{}]", fmt::join(texts, ", "))));
  }
  return fmt::format("\"labels\": {{{}}}", fmt::join(entries, ", "));
}

std::string LabelMap::key() const {
  std::string text;
  for_each_label(*this, [&](Label label, int index) { text += fmt::format("{:x}={} ", label, index); });
  return text;
}

void refuse_unlisted(Label label, const std::string& file) {
  refuse("{} has the label {}, which none of the job's classes has; list it in data.labels or data.ignore_label", file,
         label_text(label));
}

void ClassFinder::look_up(Label label, const std::string& file) {
  const std::optional<int> index = map_.class_of(label);
  if (!index) refuse_unlisted(label, file);
  set(label, *index);
}

}  // namespace traind
