#pragma once

// What nnU-Net calls a data set's fingerprint: all that a model which configures itself knows of the data.

#include <array>
#include <vector>

#include "engine/data/volumes/grid.h"

namespace traind {

class VolumeSet;

// Of one channel, in the units of `data.mean` and `data.clip`.
struct Intensities {
  // Whether they are Hounsfield units, by the set's description, its layout or their values.
  bool is_ct = false;
  // Of all voxels.
  double mean = 0;
  double deviation = 1;
  // Of the foreground: its 0.5th and 99.5th percentiles, its mean and its deviation. Where it has fewer than two
  // values, the range, mean and deviation of all voxels stand in. The low is below the high, and no deviation is 0.
  double foreground_low = 0;
  double foreground_high = 0;
  double foreground_mean = 0;
  double foreground_deviation = 1;
};

struct DatasetFingerprint {
  // Along the axes of the turned volume, before any resampling. An image has H x 1 x W pixels, 1 apart.
  struct Case {
    Extent extent{};
    Spacing spacing{1, 1, 1};
  };

  std::vector<Case> cases;
  std::vector<Intensities> channels;
  // Whether the cases are images of 8-bit grey or RGB, whose values have one scale.
  bool has_byte_images = false;
  // For each axis: whether mirroring along it could turn a class into another, or into the background.
  std::array<bool, 3> is_sided{true, true, true};
  // Along each axis: the mean length of a run of the thinnest class, the background included, in the tenth of the
  // cases where that is least. It is in the units of the spacing, and 0 if it is not known.
  std::array<double, 3> thickness{};
};

// Takes every case's header, and the voxels of as many cases as can be read in seconds. Needs no preparation, and does
// not depend on the set's spacing, clip, mean or deviation.
DatasetFingerprint take_fingerprint(const VolumeSet& set);

}  // namespace traind
