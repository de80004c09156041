#pragma once

// Moves tiles between a tensor and Winograd's domain. The points along the depth are taken one at a time, so only the
// points of one plane are ever in the cache together.

#include "engine/backends/cpu/products/gemm.h"
#include "engine/backends/cpu/products/winograd_transforms.h"
#include "engine/backends/cpu/threads.h"
#include "engine/tensor/type.h"

namespace traind::cpu {

using Triple = std::array<int64_t, 3>;  // Depth, height, width.

// Some channels of a channels-last tensor. It reads as zero beyond its extent.
struct Volume {
  float* data;
  int64_t channels;
  int64_t sample_stride;
  Triple extent;
  Triple strides;
  Triple padding;  // How far before the tensor the first tile starts.

  static Volume dense(const float* data, const Triple& extent, int64_t channels, const Triple& padding = {});
  Volume part(Range channel_range) const;
  Volume mirrored() const;  // Along all three axes.
};

// Tiles are numbered by sample, depth, height and width.
struct TileGrid {
  Triple size;   // The extents of a tile.
  Triple count;  // The tiles along each axis of a sample.

  int64_t per_sample() const { return count[0] * count[1] * count[2]; }
};

// For each point of a plane, a matrix of tiles by channels.
struct Plane {
  float* data;
  int64_t point_stride;
  int64_t tile_stride;  // Whole vectors.

  float* at(int64_t point) const { return data + point * point_stride; }
};

// Works on one strip of neighbouring tiles at a time, in scratch memory that stays in L1.
class StripTransformer {
 public:
  using Stage = Transform Algorithm::*;

  static int64_t scratch_floats(int64_t channels);

  StripTransformer(const Algorithm& depth, const Algorithm& side, int64_t lanes)
      : depth_(depth), side_(side), lanes_(lanes) {}

  int depth_points() const { return depth_.points(); }
  int plane_points() const { return side_.points() * side_.points(); }

  struct Job {
    Stage stage;
    const Volume& volume;
    const TileGrid& tiling;
    Range tiles;
    int depth_point;
    Plane plane;
    float* scratch;
  };

  void to_points(const Job& job) const;

  // Must be called for the depth points in order, since each call adds to what the earlier calls stored.
  void from_points(const Job& job, bool accumulate) const;

 private:
  struct Strip {
    float* sample;
    Triple corner;
    int64_t tiles;
    int64_t width;    // In pixels.
    Range inside;     // The strip's pixels that lie inside the volume.
    float* in_plane;  // The strip's first tile in the plane, at the first point.
  };

  template <typename Visit>
  void for_each_strip(const Job& job, int64_t patch, Visit visit) const;
  void gather(const Job& job, const Strip& strip, int64_t row, float* to) const;
  void scatter(const Job& job, const Strip& strip, int64_t row, const float* from, bool accumulate) const;

  WinogradOps ops_ = winograd_ops();
  const Algorithm& depth_;
  const Algorithm& side_;
  int64_t lanes_;
};

}  // namespace traind::cpu
