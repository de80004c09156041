#pragma once

// Which values and colours in masks make up each class: the job's `data.labels` and `data.ignore_label`.

#include <array>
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
  bool names_background() const;
  // Adds that class too, if there is none.
  void add_zero_to_background();
  std::vector<std::string> names() const;
  // Each class's first label.
  LabelValues values() const;

  // The class that lists just this label, or kIgnoredClass.
  std::optional<int> listing(Label label) const;
  // Also takes a grey for its number and the other way round, a transparent pixel for 0, and the nearest label.
  std::optional<int> class_of(Label label) const;
  // The class of the nearest label that has kAndNearest.
  std::optional<int> nearest(Label label) const;
  bool is_foreground(int index) const { return index > 0 && index < std::ssize(classes); }

  // As a job file has it: "labels": {...}.
  std::string line() const;
  // The same for maps that give every label the same class.
  std::string key() const;

  bool operator==(const LabelMap&) const = default;

  // Empty while they are not known.
  std::vector<Class> classes;
  std::vector<Label> ignored;
};

[[noreturn]] void refuse_unlisted(Label label, const std::string& file);

// A map's class_of, for many pixels.
class ClassFinder {
 public:
  // `map` must outlive this.
  explicit ClassFinder(const LabelMap& map) : map_(map) {}

  // Refuses a label that the map lacks.
  float find(Label label, const std::string& file) {
    if (slot_of(label).label != label) look_up(label, file);
    return slot_of(label).index;
  }
  // Overrules the map, in a mask whose labels are all bytes.
  void set(Label label, int index) { slot_of(label) = {label, static_cast<float>(index)}; }

 private:
  struct Slot {
    Label label = -1;
    float index = 0;
  };

  Slot& slot_of(Label label) { return slots_[(label ^ label >> 10 ^ label >> 20) % slots_.size()]; }
  void look_up(Label label, const std::string& file);

  const LabelMap& map_;
  std::array<Slot, 1024> slots_;
};

}  // namespace traind
