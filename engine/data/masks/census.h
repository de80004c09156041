#pragma once

// What a mask holds, and the classes that this gives its pixels.

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/data/masks/mask_rows.h"

namespace traind {

struct LabelCount {
  Label label = 0;
  // Of a palette's index, unless an earlier one has the same. Else 0.
  Label colour = 0;
  int64_t pixels = 0;
  // Those that end a square of four with this label.
  int64_t inner = 0;
  // Its stretches within rows, and those of them whose value lies between their neighbours', as on a blurred edge.
  int64_t runs = 0;
  int64_t ramps = 0;

  // Whether it makes up specks and lines, and no areas.
  bool is_thin() const { return 4 * inner <= pixels; }
};

struct Census {
  struct Traits {
    bool is_indexed = false;
    bool is_bilevel = false;
    bool is_lossy = false;
    // Whether it has too many labels to keep, so that only the commonest are counted.
    bool is_partial = false;
  };

  // By label. Empty for a damaged mask.
  std::vector<LabelCount> counts;
  Traits traits;
};

Census take_census(const File& mask);

// For the cache.
std::string serialise(std::span<const Census> censuses);
std::vector<Census> parse_censuses(std::string_view bytes);

// The class of each of the census's labels, if the map has one. A palette goes by its colours if the map lists them
// all, and else by its indices. Refuses an entry whose index and colour are of two classes.
std::vector<std::optional<int>> classes_of(const Census& census, const LabelMap& map, const std::string& file);

// Gives a mask's classes row by row. Refuses a label that the map lacks.
class MaskClasses {
 public:
  // `map` must outlive this.
  MaskClasses(const File& mask, const LabelMap& map);
  void read(std::span<float> row);

 private:
  const std::string name_;
  MaskRows rows_;
  ClassFinder finder_;
};

}  // namespace traind
