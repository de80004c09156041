#pragma once

// Pictures of volumes with their masks. An image, which is a volume of H x 1 x W, has one slice.

#include <filesystem>
#include <string>

#include "engine/data/overlay.h"
#include "engine/data/volumes/volume_file.h"

namespace traind {

// How a volume lies in space. Its image and its masks fill this box, whatever their grids.
struct SlicePlacement {
  Geometry grid;
  // Such as "RAS". Anything else is drawn as it is stored.
  std::string orientation;
};

// Keeps a mask's classes in a nameless file, to be drawn later.
class KeptMask {
 public:
  KeptMask(const VolumeLayout& layout, const std::filesystem::path& scratch_folder);

  void add(std::span<const float> plane_of_classes);
  // Once it has every plane.
  ArrayVolume volume() const { return ArrayVolume(file_.share()); }

 private:
  File file_;
  std::vector<std::byte> bytes_;
};

// The slice across each axis that has the most foreground, side by side and to one scale. The head and the front are
// up, and the patient's right and front are on the left.
Picture draw_overlay(const ArrayVolume& image, const ArrayVolume& classes, const SlicePlacement& placement);
int64_t overlay_bytes(const VolumeLayout& image, const VolumeLayout& classes);

// One slice with its true mask, and with its predicted one. It is the one in the plane of the scan that has the most
// true foreground or, without any, the most predicted. The longer side has `side` pixels.
std::array<Picture, 2> draw_comparison(const ArrayVolume& image, const ArrayVolume& truth, const ArrayVolume& predicted,
                                       const SlicePlacement& placement, bool has_ignored, int64_t side);
int64_t comparison_bytes(const VolumeLayout& layout, int64_t side);

}  // namespace traind
