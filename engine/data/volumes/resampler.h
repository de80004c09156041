#pragma once

#include <span>
#include <vector>

#include "engine/data/volumes/grid.h"

namespace traind {

// Changes the number of voxels of a volume that arrives a plane at a time. Both grids fill the same box in space, as
// with PyTorch's align_corners=False. Where a voxel is NaN, the nearer of two is taken, so holes do not grow.
class Resampler {
 public:
  enum class Method { kTrilinear, kNearest };

  // The extents are planes, rows and columns, and each voxel is `channels` values in a row.
  Resampler(const Extent& from, const Extent& to, int64_t channels, Method method);
  static int64_t bytes(const Extent& from, const Extent& to, int64_t channels);

  // Takes the next plane, and gives `sink` the new planes that are then known. The sink may change them, and `plane`
  // with them. After a volume's last plane, the next volume can begin.
  void push(std::span<float> plane, const PlaneSink& sink);

 private:
  // The two old positions that a new one lies between, and its distance from the first.
  struct Tap {
    int32_t low;
    int32_t high;
    float weight;
  };

  Tap tap(int axis, int64_t position) const;
  void resize_plane(std::span<const float> plane, std::span<float> resized);

  Extent from_;
  Extent to_;
  int64_t channels_;
  Method method_;
  std::vector<Tap> column_taps_;
  std::vector<float> row_;
  // The last two planes, resized, and the one made between them.
  std::vector<float> earlier_;
  std::vector<float> latest_;
  std::vector<float> blended_;
  int64_t pushed_ = 0;
  int64_t made_ = 0;
};

}  // namespace traind
