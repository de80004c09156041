#pragma once

// Where a volume lies in space, and the 48 orders in which its voxels can be stored.

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "engine/data/volumes/grid.h"

namespace traind {

// From i,j,k,1 to millimetres towards the patient's right, front and head, row by row.
using Affine = std::array<double, 12>;

struct Geometry {
  Extent extent{};
  Spacing spacing{1, 1, 1};
  // Unset if the file does not say where it lies.
  std::optional<Affine> affine;

  bool operator==(const Geometry&) const = default;
};

// A permutation of a volume's axes, and a flip of some. By default it changes nothing.
struct Turn {
  // For each new axis: the old one that it is, and whether it now runs the other way.
  std::array<int, 3> from{0, 1, 2};
  std::array<bool, 3> flipped{};

  // For what has a value along each axis, such as an extent.
  template <typename T>
  std::array<T, 3> permuted(const std::array<T, 3>& old) const {
    return {old[from[0]], old[from[1]], old[from[2]]};
  }
  Turn inverse() const;
  Turn then(const Turn& next) const;

  bool operator==(const Turn&) const = default;
};

// Whether it names one end of each of the patient's axes, as "RAS" and "PIL" do.
bool is_orientation(std::string_view text);

// The ends that i, j and k point most nearly to, as nibabel's aff2axcodes names them. Empty without an affine.
std::string orientation_of(const Geometry& volume);

// Changes nothing unless both are orientations.
Turn turn_between(std::string_view from, std::string_view to);

// The turn that brings each voxel of `part` to the index of the voxel of `image` that lies in the same place. Unset if
// there is none. A part of the image's extent that was saved without its place is taken to be stored as the image is.
std::optional<Turn> turn_onto(const Geometry& part, const Geometry& image);

}  // namespace traind
