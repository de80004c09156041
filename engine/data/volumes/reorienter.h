#pragma once

#include <filesystem>
#include <span>
#include <vector>

#include "base/file.h"
#include "engine/data/volumes/orientation.h"

namespace traind {

// Turns a volume that arrives a plane at a time, in NIfTI's order, and holds two planes for that. Unless the planes
// keep their order, the volume passes through a nameless file.
class Reorienter {
 public:
  // Each voxel is `channels` values in a row.
  Reorienter(const Extent& extent, const Turn& turn, const std::filesystem::path& scratch_folder, int64_t channels = 1);
  static int64_t bytes(const Extent& extent, const Turn& turn, int64_t channels = 1);

  // Takes the next plane, and gives `sink` the new planes that are then known. The sink may change them, and `plane`
  // with them.
  void push(std::span<float> plane, const PlaneSink& sink);

 private:
  void turn_plane(std::span<const float> plane);
  void gather_plane(int64_t index);
  // From the old plane that is now at `position` along `across_`.
  void read_piece(int64_t position, int64_t offset, std::span<float> to) const;

  // All of these count the axes as planes, rows and columns.
  Turn turn_;
  Extent from_;
  Extent to_;
  // The new axis along which the old planes follow each other.
  int across_;
  int64_t channels_;

  File scratch_;
  // An old plane, with its two axes in their new order and direction.
  std::vector<float> turned_;
  std::vector<float> gathered_;
  int64_t pushed_ = 0;
};

}  // namespace traind
