#pragma once

#include <span>
#include <vector>

#include "engine/data/volumes/prepared_case.h"
#include "engine/data/volumes/warp.h"

namespace traind {

// Reads warped patches of one size: the image linearly interpolated, and the nearest voxel's class. It works in tiles,
// so its memory does not depend on the warp. For one thread.
class WarpSampler {
 public:
  WarpSampler(const Extent& size, int64_t channels);
  // Beside `scratch`, which grows no larger than it does for reading the patch as it lies.
  static int64_t bytes(const Extent& size, int64_t channels);

  // Gives what PreparedCase does for the patch at `start`, but warped. The case is padded in the same way.
  void read(const PreparedCase& source, const Extent& start, const Warp& warp, std::span<float> image,
            std::span<uint8_t> labels, std::vector<float>& scratch);

 private:
  class Pass;

  const Extent size_;
  const int64_t channels_;
  // The box of the case that one tile shows.
  std::vector<float> box_image_;
  std::vector<uint8_t> box_labels_;
  // For each control point along W: its weight at each column of the patch.
  std::vector<float> column_weights_;
};

}  // namespace traind
