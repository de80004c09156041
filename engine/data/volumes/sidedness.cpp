#include "engine/data/volumes/sidedness.h"

#include <algorithm>
#include <bit>
#include <cctype>
#include <cmath>
#include <utility>

namespace traind {
namespace {

// A class keeps to a side if more than 65% of it lies there.
constexpr double kMostLead = 0.3;
// One order of two classes may have 60% of their successions. A few more are chance where the classes seldom meet.
constexpr double kMostImbalance = 0.2;
constexpr double kChancePerRun = 0.02;

// These count anywhere in a word, as in "leftkidney".
constexpr std::array kSideStems{"left",   "right",    "anter",  "poster",  "super",   "infer", "upper",  "lower",
                                "front",  "medial",   "later",  "dors",    "ventral", "crani", "caudal", "rostral",
                                "proxim", "distal",   "bottom", "sinist",  "dext",    "link",  "recht",  "gauche",
                                "droit",  "izquierd", "derech", "esquerd", "direit",  "destr", "左",     "右"};
// With the heart's chambers, the lungs' lobes and FreeSurfer's hemispheres.
constexpr std::array kSideWords{"l",    "r",    "lt",   "rt", "lh", "rh", "ant", "post", "sup", "inf", "top", "up",
                                "down", "back", "rear", "lv", "rv", "la", "ra",  "lul",  "lll", "rul", "rml", "rll"};

}  // namespace

std::vector<std::string> words_of(std::string_view name) {
  std::vector<std::string> words;
  const auto is_letter = [](unsigned char byte) { return std::isalpha(byte) || byte >= 0x80; };
  for (size_t i = 0; i < name.size(); ++i) {
    const auto at = [&](size_t place) -> unsigned char { return place < name.size() ? name[place] : ' '; };
    if (!is_letter(at(i))) continue;
    const bool is_hump = std::isupper(at(i)) && (std::islower(at(i - 1)) || std::islower(at(i + 1)));
    if (is_hump || !is_letter(at(i - 1))) words.emplace_back();
    words.back() += static_cast<char>(std::tolower(at(i)));
  }
  return words;
}

bool names_a_side(std::string_view name) {
  return std::ranges::any_of(words_of(name), [](const std::string& word) {
    return std::ranges::count(kSideWords, word) > 0 ||
           std::ranges::any_of(kSideStems, [&](const char* stem) { return word.find(stem) != std::string::npos; });
  });
}

Sidedness::Sidedness(int64_t classes)
    : classes_(classes), pairs_(3 * classes * classes), runs_(classes), thicknesses_(classes) {}

void Sidedness::begin_case(const StoredPlane& plane) {
  to_stored_ = plane.turn.inverse();
  if (plane.layout.reversed) to_stored_ = to_stored_.then({.from = {2, 1, 0}});
  moments_.assign(classes_, {});
  earlier_runs_ = runs_;
  across_planes_.assign(plane.values.size(), {});
}

inline void Sidedness::follow(int stored_axis, Last& last, Last next) {
  const Last before = std::exchange(last, next);
  const uint32_t gap = next.position - before.position - 1;
  if (before.label == next.label && gap == 0) return;
  const int axis = to_stored_.from[stored_axis];
  ++runs_[next.label][axis];
  if (before.label != 0 && gap > 0) ++runs_[0][axis];
  if (before.label == 0 || before.label == next.label) return;
  Pair& pair = pairs_[to_stored_.flipped[stored_axis] ? index_of(axis, next.label, before.label)
                                                      : index_of(axis, before.label, next.label)];
  ++pair.successions[std::min<int>(std::bit_width(gap), kGaps - 1)];
}

void Sidedness::add(const StoredPlane& plane, const Spacing& spacing) {
  if (plane.index == 0) begin_case(plane);
  const auto [planes, rows, columns] = plane.layout.stored();
  const auto index = static_cast<int32_t>(plane.index);
  across_rows_.assign(columns, {});
  for (int32_t row = 0; row < rows; ++row) {
    const float* labels = &plane.values[row * columns];
    Last across_columns;
    for (int32_t column = 0; column < columns; ++column) {
      const auto label = static_cast<int32_t>(labels[column]);
      if (label == 0 || label >= classes_) continue;
      follow(0, across_planes_[row * columns + column], {index, label});
      follow(1, across_rows_[column], {row, label});
      follow(2, across_columns, {column, label});
      const std::array place{index - (planes - 1) / 2.0, row - (rows - 1) / 2.0, column - (columns - 1) / 2.0};
      Moments& moments = moments_[label];
      ++moments.count;
      for (int axis = 0; axis < 3; ++axis) {
        moments.sum[axis] += place[axis];
        moments.squares[axis] += place[axis] * place[axis];
      }
    }
  }
  if (plane.index + 1 < planes) return;
  note_thicknesses(planes * rows * columns, spacing);
  end_case();
}

void Sidedness::note_thicknesses(int64_t voxels, const Spacing& spacing) {
  auto background = static_cast<double>(voxels);
  for (const Moments& one : moments_) background -= one.count;
  for (int64_t label = 0; label < classes_; ++label) {
    for (int axis = 0; axis < 3; ++axis) {
      const int64_t runs = runs_[label][axis] - earlier_runs_[label][axis];
      const double length = (label == 0 ? background : moments_[label].count) * spacing[axis];
      if (runs > 0) thicknesses_[label][axis].push_back(length / static_cast<double>(runs));
    }
  }
}

// Each class's places are taken to be normally distributed.
void Sidedness::end_case() {
  moments_[0].count = 1;
  for (int axis = 0; axis < 3; ++axis) {
    const auto mean = [&](const Moments& one) { return one.sum[axis] / one.count; };
    const auto variance = [&](const Moments& one) {
      constexpr double kWithinVoxel = 1.0 / 12;
      return one.squares[axis] / one.count - mean(one) * mean(one) + kWithinVoxel;
    };
    for (int64_t first = 1; first < classes_; ++first) {
      const Moments& one = moments_[first];
      for (int64_t second = 0; second < first; ++second) {
        const Moments& other = moments_[second];
        if (one.count == 0 || other.count == 0) continue;
        const double lead = std::erf((mean(one) - mean(other)) / std::sqrt(2 * (variance(one) + variance(other))));
        Pair& pair = pairs_[index_of(to_stored_.from[axis], first, second)];
        pair.lead += to_stored_.flipped[axis] ? -lead : lead;
        ++pair.cases;
      }
    }
  }
}

bool Sidedness::has_seen_all() const {
  return std::all_of(runs_.begin() + 1, runs_.end(), [](const auto& counts) { return counts[0] > 0; });
}

bool Sidedness::is_sided(int axis) const {
  bool has_foreground = false;
  for (int64_t first = 1; first < classes_; ++first) {
    for (int64_t second = 0; second < first; ++second) {
      const Pair& pair = pairs_[index_of(axis, first, second)];
      has_foreground = has_foreground || pair.cases > 0;
      if (std::abs(pair.lead) > kMostLead * pair.cases) return true;

      // Scattered objects of two parts alternate along a line, and only the short gaps tell their order.
      const double chance = kChancePerRun * std::min(runs_[first][axis], runs_[second][axis]);
      int64_t forwards = 0;
      int64_t backwards = 0;
      for (int gap = 0; gap < kGaps; ++gap) {
        forwards += pair.successions[gap];
        backwards += pairs_[index_of(axis, second, first)].successions[gap];
        if (std::abs(forwards - backwards) > kMostImbalance * (forwards + backwards) + chance) return true;
      }
    }
  }
  return !has_foreground;
}

double Sidedness::thickness(int axis) const {
  double least = 0;
  for (const auto& of_class : thicknesses_) {
    std::vector<double> means = of_class[axis];
    if (means.empty()) continue;
    const auto low = means.begin() + std::ssize(means) / 10;
    std::ranges::nth_element(means, low);
    if (least == 0 || *low < least) least = *low;
  }
  return least;
}

}  // namespace traind
