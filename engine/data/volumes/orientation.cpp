#include "engine/data/volumes/orientation.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace traind {
namespace {

using Point = std::array<double, 3>;

// The ends of the patient's axes. An affine's millimetres grow towards the first three.
constexpr std::string_view kEnds = "RASLPI";

// What nibabel's users and SimpleITK give an array whose place they do not know.
constexpr std::array kPlaceholders{Affine{1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0},
                                   Affine{-1, 0, 0, 0, 0, -1, 0, 0, 0, 0, 1, 0}};

// The one that changes nothing is first.
std::vector<Turn> all_turns() {
  std::vector<Turn> turns;
  std::array from{0, 1, 2};
  do {
    for (int flips = 0; flips < 8; ++flips) {
      turns.push_back({from, {(flips & 1) != 0, (flips & 2) != 0, (flips & 4) != 0}});
    }
  } while (std::ranges::next_permutation(from).found);
  return turns;
}

Turn turn_from_ras(std::string_view orientation) {
  Turn turn;
  for (int axis = 0; axis < 3; ++axis) {
    const size_t end = kEnds.find(orientation[axis]);
    turn.from[axis] = static_cast<int>(end % 3);
    turn.flipped[axis] = end >= 3;
  }
  return turn;
}

double step_along(const Affine& affine, int axis) {
  return std::hypot(affine[axis], affine[4 + axis], affine[8 + axis]);
}

Point place_of(const Affine& affine, const Extent& voxel) {
  Point place{};
  for (size_t row = 0; row < 3; ++row) {
    const double* weights = &affine[4 * row];
    place[row] = weights[0] * voxel[0] + weights[1] * voxel[1] + weights[2] * voxel[2] + weights[3];
  }
  return place;
}

// How far apart two grids of `extent` lie at the most, in millimetres, once `part` has been turned.
double distance(const Affine& part, const Turn& turn, const Affine& image, const Extent& extent) {
  double most = 0;
  for (int corner = 0; corner < 8; ++corner) {
    Extent in_image{};
    Extent in_part{};
    for (int axis = 0; axis < 3; ++axis) {
      in_image[axis] = (corner >> axis & 1) * (extent[axis] - 1);
      in_part[turn.from[axis]] = turn.flipped[axis] ? extent[axis] - 1 - in_image[axis] : in_image[axis];
    }
    const Point a = place_of(part, in_part);
    const Point b = place_of(image, in_image);
    most = std::max(most, std::hypot(a[0] - b[0], a[1] - b[1], a[2] - b[2]));
  }
  return most;
}

}  // namespace

Turn Turn::inverse() const {
  Turn back;
  for (int axis = 0; axis < 3; ++axis) {
    back.from[from[axis]] = axis;
    back.flipped[from[axis]] = flipped[axis];
  }
  return back;
}

Turn Turn::then(const Turn& next) const {
  Turn both{next.permuted(from), next.permuted(flipped)};
  for (int axis = 0; axis < 3; ++axis) both.flipped[axis] = both.flipped[axis] != next.flipped[axis];
  return both;
}

bool is_orientation(std::string_view text) {
  return text.size() == 3 && text.find_first_not_of(kEnds) == std::string_view::npos &&
         std::ranges::is_permutation(turn_from_ras(text).from, Turn().from);
}

std::string orientation_of(const Geometry& volume) {
  if (!volume.affine) return "";
  const Affine& affine = *volume.affine;
  // The small second term decides for a scan that is tilted by 45 degrees, alike for every order of its voxels.
  const auto nearness_to_ras = [&](const Turn& turn) {
    double sum = 0;
    for (int axis = 0; axis < 3; ++axis) {
      const int old = turn.from[axis];
      const double along = affine[4 * axis + old] + 1e-4 * (axis + 1) * affine[4 * ((axis + 1) % 3) + old];
      sum += (turn.flipped[axis] ? -along : along) / step_along(affine, old);
    }
    return sum;
  };
  const Turn from_ras = std::ranges::max(all_turns(), {}, nearness_to_ras).inverse();
  std::string ends;
  for (int axis = 0; axis < 3; ++axis) ends += kEnds[from_ras.from[axis] + (from_ras.flipped[axis] ? 3 : 0)];
  return ends;
}

Turn turn_between(std::string_view from, std::string_view to) {
  if (!is_orientation(from) || !is_orientation(to)) return {};
  return turn_from_ras(from).inverse().then(turn_from_ras(to));
}

std::optional<Turn> turn_onto(const Geometry& part, const Geometry& image) {
  if (part.affine && image.affine) {
    const Affine& affine = *image.affine;
    const double half_a_voxel = std::min({step_along(affine, 0), step_along(affine, 1), step_along(affine, 2)}) / 2;
    for (const Turn& turn : all_turns()) {
      if (turn.permuted(part.extent) != image.extent) continue;
      if (distance(*part.affine, turn, affine, image.extent) < half_a_voxel) return turn;
    }
    if (std::ranges::count(kPlaceholders, *part.affine) == 0) return std::nullopt;
  }
  return part.extent == image.extent ? std::optional(Turn()) : std::nullopt;
}

}  // namespace traind
