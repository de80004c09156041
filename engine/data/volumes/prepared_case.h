#pragma once

#include <span>
#include <vector>

#include "engine/data/volumes/labels.h"
#include "engine/data/volumes/volume_file.h"

namespace traind {

// A box of a volume, which it may overhang.
struct Patch {
  Extent start{};
  Extent size{};
};

// The start of a window of `side` voxels that has all of a shorter axis in its middle.
inline int64_t centred_start(int64_t extent, int64_t side) { return (extent - side) / 2; }

// An image as the model sees it, on disk. Nothing is mapped, so reading it adds nothing to the resident set.
class PreparedImage {
 public:
  // A user's array, as it is.
  explicit PreparedImage(File array);
  // What an ImageWriter wrote with these settings.
  PreparedImage(const File& preprocessed, const Preprocessing& preprocessing);

  const VolumeLayout& layout() const { return volume_.layout(); }
  // Regridded and clipped, but not standardised.
  const ArrayVolume& unscaled() const { return volume_; }
  // Gives f32[D,H,W,C]. What is outside the volume or not finite takes the clip's lower bound, or without one, zero.
  void read(const Patch& patch, std::span<float> to, std::vector<float>& scratch) const;

 private:
  struct Channel {
    float mean = 0;
    float scale = 1;
    float missing = 0;
    // For samples that were stored unclipped.
    float low = 0;
    float high = 1;
  };

  ArrayVolume volume_;
  std::vector<Channel> channels_;
};

// The open files of one case.
class PreparedCase {
 public:
  PreparedImage image;
  // Each voxel's class.
  ArrayVolume labels;
  ForegroundIndex foreground;

  // Gives u8[D,H,W], with background outside the volume.
  void read_labels(const Patch& patch, std::span<uint8_t> to, std::vector<float>& scratch) const;
};

}  // namespace traind
