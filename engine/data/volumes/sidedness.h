#pragma once

// Whether classes differ by side, so that a mirrored case would carry wrong labels.

#include <array>
#include <string_view>
#include <vector>

#include "engine/data/volumes/volume_set.h"

namespace traind {

// In lower case: "KidneyL_2" has "kidney" and "l".
std::vector<std::string> words_of(std::string_view name);

// Whether a class's name has a word such as "left", "R" or "anterior".
bool names_a_side(std::string_view name);

// Compares some cases' labels with their mirror images. Holds 8 bytes for each voxel of a plane.
class Sidedness {
 public:
  explicit Sidedness(int64_t classes);

  // Takes planes of classes, case after case. Those of `classes` or more are passed over. `spacing` is turned.
  void add(const StoredPlane& plane, const Spacing& spacing);

  // Whether each class but the background has occurred.
  bool has_seen_all() const;
  // Along an axis of the turned cases. False only if there was foreground, no class keeps to one side of the cases or
  // of another class, and each two classes follow each other about as often in both orders.
  bool is_sided(int axis) const;
  // As DatasetFingerprint::thickness.
  double thickness(int axis) const;

 private:
  // Successions are counted by the background between the two classes: none, 1 voxel, up to 3, up to 7, and so on.
  static constexpr int kGaps = 12;

  // The last foreground along a line of voxels.
  struct Last {
    int32_t position = 0;
    int32_t label = 0;
  };
  // Of the places of a class's voxels in one case, from the case's centre.
  struct Moments {
    double count = 0;
    std::array<double, 3> sum{};
    std::array<double, 3> squares{};
  };
  // What is known of two classes along an axis. The background stands for the centre of the case.
  struct Pair {
    // How often the second comes next after the first.
    std::array<int32_t, kGaps> successions{};
    // Over the cases with both: by how much the first's voxels are likelier to lie after the second's than before them.
    float lead = 0;
    int32_t cases = 0;
  };

  size_t index_of(int axis, int64_t first, int64_t second) const {
    return (axis * classes_ + first) * classes_ + second;
  }
  void begin_case(const StoredPlane& plane);
  void follow(int stored_axis, Last& last, Last next);
  void end_case();
  void note_thicknesses(int64_t voxels, const Spacing& spacing);

  const int64_t classes_;
  std::vector<Pair> pairs_;
  // For each class and axis: how many runs the class has on all lines, and their mean length in each case. The
  // background's runs are the gaps in the foreground.
  std::vector<std::array<int64_t, 3>> runs_;
  std::vector<std::array<std::vector<double>, 3>> thicknesses_;

  // Of the current case. For its planes, rows and columns: the turned axis, and whether that runs the other way.
  Turn to_stored_;
  std::vector<Moments> moments_;
  std::vector<std::array<int64_t, 3>> earlier_runs_;
  std::vector<Last> across_planes_;
  std::vector<Last> across_rows_;
};

}  // namespace traind
