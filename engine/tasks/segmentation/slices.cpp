#include "engine/tasks/segmentation/slices.h"

#include <algorithm>
#include <cmath>

#include "engine/data/dataset.h"
#include "engine/data/label_values.h"

namespace traind {
namespace {

// The pixels that the longest side of a volume gets.
constexpr int64_t kVolumeSide = 512;
// A slice is read this many values at a time, or a row if that is more.
constexpr int64_t kBandValues = 1 << 18;

bool is_flat(const Extent& extent) { return extent[1] == 1; }

// For each position along each axis, the voxels that have a class other than the background.
using Profiles = std::array<std::vector<int64_t>, 3>;

Profiles foreground_of(const ArrayVolume& classes, bool has_ignored) {
  const VolumeLayout& layout = classes.layout();
  const auto [planes, rows, columns] = layout.stored();
  Profiles stored{std::vector<int64_t>(planes), std::vector<int64_t>(rows), std::vector<int64_t>(columns)};
  std::vector<uint8_t> plane(rows * columns);
  std::vector<float> scratch;
  for (int64_t index = 0; index < planes; ++index) {
    classes.read_box<uint8_t>(0, layout.stored({index, 0, 0}), layout.stored({1, rows, columns}),
                              {plane.data(), layout.stored({0, columns, 1})}, scratch);
    for (int64_t i = 0; i < rows * columns; ++i) {
      if (plane[i] == 0 || (has_ignored && plane[i] == kIgnoredClass)) continue;
      ++stored[0][index];
      ++stored[1][i / columns];
      ++stored[2][i % columns];
    }
  }
  if (layout.reversed) std::swap(stored[0], stored[2]);
  return stored;
}

// As a share of the axis. Of equals, the nearest to the middle.
double fullest(std::span<const int64_t> profile) {
  const int64_t count = std::ssize(profile);
  const auto rank = [&](int64_t at) { return std::pair(profile[at], -std::abs(2 * at + 1 - count)); };
  int64_t best = 0;
  for (int64_t at = 1; at < count; ++at) best = rank(at) > rank(best) ? at : best;
  return (best + 0.5) / count;
}

// How a slice across one axis is shown.
struct View {
  View(const SlicePlacement& placement, int across, double position)
      : across(across), position(position), down(across == 0 ? 1 : 0), right(across == 2 ? 1 : 2) {
    if (is_orientation(placement.orientation)) {
      const auto height_of = [&](int axis) { return std::string_view("RLAPSI").find(placement.orientation[axis]); };
      if (height_of(right) > height_of(down)) std::swap(down, right);
      flips_down = std::string_view("AS").find(placement.orientation[down]) != std::string_view::npos;
      flips_right = std::string_view("RA").find(placement.orientation[right]) != std::string_view::npos;
    }
    height = placement.grid.extent[down] * placement.grid.spacing[down];
    width = placement.grid.extent[right] * placement.grid.spacing[right];
  }

  int across;
  double position;
  int down;
  int right;
  bool flips_down = false;
  bool flips_right = false;
  // In the units of the spacing.
  double height = 0;
  double width = 0;
};

// Reads a slice's rows, a band at a time.
class SliceReader {
 public:
  SliceReader(const ArrayVolume& volume, const View& view) : volume_(&volume), view_(view) {}

  void operator()(int64_t channel, int64_t row, std::span<float> to) {
    const Extent& extent = volume_->layout().extent;
    if (view_.flips_down) row = extent[view_.down] - 1 - row;
    const int64_t width = std::ssize(to);
    const int64_t rows = std::clamp<int64_t>(kBandValues / width, 1, extent[view_.down]);
    if (const std::pair wanted(channel, row / rows); std::exchange(held_, wanted) != wanted) {
      Extent start{};
      Extent size{1, 1, 1};
      Extent strides{};
      start[view_.across] = static_cast<int64_t>(view_.position * extent[view_.across]);
      start[view_.down] = row / rows * rows;
      size[view_.down] = rows;
      size[view_.right] = width;
      strides[view_.down] = width;
      strides[view_.right] = 1;
      band_.resize(rows * width);
      volume_->read_box<float>(channel, start, size, {band_.data(), strides}, scratch_);
    }
    std::copy_n(&band_[row % rows * width], width, to.begin());
    if (view_.flips_right) std::ranges::reverse(to);
  }

 private:
  const ArrayVolume* volume_;
  View view_;
  // The channel and the number of the band.
  std::pair<int64_t, int64_t> held_{-1, -1};
  std::vector<float> band_;
  std::vector<float> scratch_;
};

// A scan's three channels are not colours.
Raster raster_of(const ArrayVolume& volume, const View& view) {
  const VolumeLayout& layout = volume.layout();
  return {layout.extent[view.down], layout.extent[view.right], is_flat(layout.extent) ? layout.channels : 1,
          SliceReader(volume, view)};
}

Picture draw_slice(const ArrayVolume& image, const View& view, double pixels_per_unit) {
  const auto pixels = [&](double length) { return std::max<int64_t>(std::llround(length * pixels_per_unit), 1); };
  return draw_image(raster_of(image, view), pixels(view.height), pixels(view.width));
}

// The axis whose slices are the thickest. Of equals, the one from foot to head, and else the one along the planes.
int scanned_axis(const SlicePlacement& placement, const VolumeLayout& layout) {
  const Geometry& grid = placement.grid;
  const auto rank = [&](int axis) {
    const bool is_upright =
        is_orientation(placement.orientation) && placement.orientation.find_first_of("SI") == size_t(axis);
    return std::tuple(grid.extent[axis] == 1, grid.spacing[axis], is_upright, axis == (layout.reversed ? 2 : 0));
  };
  return is_flat(grid.extent) ? 1 : std::ranges::max({0, 1, 2}, {}, rank);
}

// Beside the pictures: a band, the profiles, and a plane as it is kept and as it is read back.
int64_t reading_bytes(const VolumeLayout& layout) {
  const auto [depth, height, width] = layout.extent;
  return std::max(kBandValues, std::ranges::max(layout.extent)) * int64_t{sizeof(float)} +
         ArrayVolume::scratch_bytes(layout.extent) + 2 * (depth + height + width) * int64_t{sizeof(int64_t)} +
         2 * layout.plane_voxels();
}

}  // namespace

KeptMask::KeptMask(const VolumeLayout& layout, const std::filesystem::path& scratch_folder)
    : file_(nameless_file(scratch_folder)) {
  write_npy_header(file_, "|u1", layout.extent, layout.reversed);
}

void KeptMask::add(std::span<const float> plane_of_classes) {
  encode_labels(plane_of_classes, {}, bytes_);
  file_.write(bytes_);
}

Picture draw_overlay(const ArrayVolume& image, const ArrayVolume& classes, const SlicePlacement& placement) {
  const auto& [extent, spacing, affine] = placement.grid;
  const double longest = std::max({extent[0] * spacing[0], extent[1] * spacing[1], extent[2] * spacing[2]});
  const auto draw = [&](const View& view, int64_t side) {
    Picture picture = draw_slice(image, view, side / longest);
    draw_mask(raster_of(classes, view), false, picture);
    return picture;
  };
  if (is_flat(extent)) return draw({placement, 1, 0.5}, std::min(std::ranges::max(extent), kMostOverlaySide));
  const Profiles foreground = foreground_of(classes, false);
  std::vector<Picture> slices;
  for (const int axis : {2, 1, 0}) {
    const View view(placement, axis, fullest(foreground[axis]));
    if (axis == 2 || std::min(extent[view.down], extent[view.right]) > 1) slices.push_back(draw(view, kVolumeSide));
  }
  return side_by_side(slices);
}

int64_t overlay_bytes(const VolumeLayout& image, const VolumeLayout& classes) {
  const int64_t longest = std::ranges::max(classes.extent);
  const int64_t side = std::min(longest, kMostOverlaySide);
  const int64_t pixels = is_flat(classes.extent) ? side * side : 3 * kVolumeSide * kVolumeSide;
  return drawing_bytes(pixels, std::max(longest, std::ranges::max(image.extent))) +
         std::max(reading_bytes(image), reading_bytes(classes));
}

std::array<Picture, 2> draw_comparison(const ArrayVolume& image, const ArrayVolume& truth, const ArrayVolume& predicted,
                                       const SlicePlacement& placement, bool has_ignored, int64_t side) {
  const int axis = scanned_axis(placement, truth.layout());
  std::vector<int64_t> foreground = foreground_of(truth, has_ignored)[axis];
  if (std::ranges::max(foreground) == 0) foreground = foreground_of(predicted, false)[axis];
  const View view(placement, axis, fullest(foreground));
  const Picture plain = draw_slice(image, view, side / std::max(view.height, view.width));
  std::array pictures{plain, plain};
  draw_mask(raster_of(truth, view), has_ignored, pictures[0]);
  draw_mask(raster_of(predicted, view), false, pictures[1]);
  return pictures;
}

int64_t comparison_bytes(const VolumeLayout& layout, int64_t side) {
  return drawing_bytes(side * side, std::ranges::max(layout.extent)) + reading_bytes(layout);
}

}  // namespace traind
