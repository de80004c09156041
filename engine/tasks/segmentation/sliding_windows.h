#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <vector>

#include "engine/data/volumes/prepared_case.h"
#include "engine/tasks/segmentation/inference.h"

namespace traind {

// Runs a model over overlapping windows, and blends their probabilities with Gaussian weights. The windows advance
// through the planes in order, so only a slab of as many planes as a window is deep is held. One that is over the
// windows' slab_limit lies in a nameless file in `scratch_folder`.
class SlidingWindows {
 public:
  // Takes all its memory at once, for the costliest of the volumes.
  SlidingWindows(const Windows& windows, std::span<const VolumeLayout> volumes, std::filesystem::path scratch_folder);
  static int64_t bytes(const Windows& windows, std::span<const VolumeLayout> volumes);

  // How often run() calls the model for this volume.
  static int64_t batches(const Windows& windows, const VolumeLayout& volume);

  // `order` is one of those volumes. It has the image's extent, and says along which axis the planes lie. `sink` gets
  // each finished plane's rows, with a voxel's probabilities side by side.
  void run(const PreparedImage& image, const VolumeLayout& order, const PatchModel& model, const PlaneSink& sink);

 private:
  // The windows along one axis.
  struct Axis {
    Axis() = default;
    Axis(int64_t extent, int64_t side, double overlap);

    std::vector<int64_t> starts;
    std::vector<float> bell;
    // At each voxel, the sum of the bells over it.
    std::vector<float> total;
    // The slab's side, at which positions wrap round, and its stride.
    int64_t held = 0;
    int64_t stride = 0;
  };

  // One position of a window along one axis: its offsets in the model's output and in the slab, and its weight.
  struct Place {
    int64_t from;
    int64_t to;
    float weight;
  };
  using Places = std::array<std::vector<Place>, 3>;

  void lay_out(const VolumeLayout& order);
  Places places_of(const Extent& start) const;
  void add_in_memory(const Places& places, std::span<const float> probabilities);
  void add_in_file(const VolumeLayout& order, const Places& places, std::span<const float> probabilities);
  void give_plane(const VolumeLayout& order, int64_t plane, const PlaneSink& sink);
  void clear_plane_in_file(int64_t place);

  const Windows windows_;
  const std::filesystem::path scratch_folder_;
  std::array<Axis, 3> axes_;
  std::vector<float> patches_;
  std::vector<float> probabilities_;
  // D,H,W,classes, as the model gives them.
  std::vector<float> slab_;
  // In its place for a large volume: planes, rows, columns, classes. A window's rows pass through `row_`.
  std::optional<File> file_;
  std::vector<float> row_;
  std::vector<float> plane_;
  std::vector<float> scratch_;
};

}  // namespace traind
