#pragma once

// Which values and colours in masks make up each class: the job's `data.labels` and `data.ignore_label`.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/data/label_values.h"

namespace traind {

// What a mask's pixel holds: a number up to kMaxLabelValue, kColourLabel with 0xrrggbb, or kTransparentLabel.
using Label = int32_t;
inline constexpr Label kColourLabel = 1 << 24;
inline constexpr Label kTransparentLabel = 1 << 25;
// Added to a label in a map, which then also takes the unlisted labels that lie nearest to it.
inline constexpr Label kAndNearest = 1 << 26;

inline constexpr std::string_view kBackground = "background";

inline Label plain_label(Label label) { return label & ~kAndNearest; }
inline bool is_number_label(Label label) { return plain_label(label) < kColourLabel; }
inline bool is_colour_label(Label label) { return (label & kColourLabel) != 0; }
// A grey colour as its number, and a number up to 255 as its grey. Any other label stays as it is.
Label as_number(Label label);
Label as_colour(Label label);
// The largest difference in red, green or blue, or that of two numbers.
int32_t label_distance(Label one, Label other);

// 255, #ff0000, transparent or ~255.
std::string label_text(Label label);
std::optional<Label> parse_label(std::string_view text);

struct LabelMap {
  struct Class {
    std::string name;
    // Never empty. Predicted masks hold the first.
    std::vector<Label> labels;

    bool operator==(const Class&) const = default;
  };

  // A class for each value, which is also its name.
  static LabelMap of(const LabelValues& values);

  // Puts any class called "background" first, and the rest in the order of their first labels.
  void sort();
  std::vector<std::string> names() const;
  // Each class's first label.
  LabelValues values() const;

  // The class that lists just this label, or kIgnoredClass.
  std::optional<int> listing(Label label) const;
  // Also takes a grey for its number and the other way round, a transparent pixel for 0, and the nearest label.
  std::optional<int> class_of(Label label) const;

  // As a job file has it: "labels": {...}.
  std::string line() const;
  // The same for maps that give every label the same class.
  std::string key() const;

  bool operator==(const LabelMap&) const = default;

  // Empty while they are not known.
  std::vector<Class> classes;
  std::vector<Label> ignored;
};

}  // namespace traind
