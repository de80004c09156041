#include "engine/tasks/segmentation/sliding_windows.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "engine/tensor/arithmetic.h"

namespace traind {
namespace {

// As a share of the side. MLPerf takes the cube root of a Gaussian whose deviation is an eighth.
constexpr double kDeviation = std::numbers::sqrt3 / 8;
constexpr int64_t kFloatBytes = sizeof(float);

Extent slab_extent(const Windows& windows, const VolumeLayout& volume) {
  Extent stored = volume.stored();
  stored[0] = std::min(stored[0], volume.stored(windows.patch)[0]);
  return volume.stored(stored);
}

bool needs_file(const Windows& windows, const VolumeLayout& volume) {
  return voxels_in(slab_extent(windows, volume)) * windows.classes * kFloatBytes > windows.slab_limit;
}

void add_scaled(float weight, const float* from, int64_t count, float* to) {
  for (int64_t k = 0; k < count; ++k) to[k] += weight * from[k];
}

// The fewest windows along an axis that overlap enough.
int64_t windows_along(int64_t extent, int64_t side, double overlap) {
  const int64_t step = std::max<int64_t>(1, static_cast<int64_t>(side * (1 - overlap)));
  return extent <= side ? 1 : ceil_div(extent - side, step) + 1;
}

// The floats of each buffer.
struct Sizes {
  Sizes(const Windows& windows, std::span<const VolumeLayout> volumes)
      : patches(windows.batch * voxels_in(windows.patch) * windows.channels),
        probabilities(windows.batch * voxels_in(windows.patch) * windows.classes) {
    for (const VolumeLayout& volume : volumes) {
      if (needs_file(windows, volume)) {
        row = std::max(row, volume.stored(windows.patch)[2] * windows.classes);
      } else {
        slab = std::max(slab, voxels_in(slab_extent(windows, volume)) * windows.classes);
      }
      plane = std::max(plane, volume.plane_voxels() * windows.classes);
      // At most, each position has a total and a start.
      axes = std::max(axes, 3 * (volume.extent[0] + volume.extent[1] + volume.extent[2]));
    }
  }

  int64_t patches;
  int64_t probabilities;
  int64_t slab = 0;
  int64_t row = 0;
  int64_t plane = 0;
  int64_t axes = 0;
};

}  // namespace

// The windows are spread evenly from one end to the other.
SlidingWindows::Axis::Axis(int64_t extent, int64_t side, double overlap) : bell(side), total(extent), held(extent) {
  if (extent <= side) {
    starts = {centred_start(extent, side)};
  } else {
    const int64_t steps = windows_along(extent, side, overlap) - 1;
    starts.resize(steps + 1);
    for (int64_t i = 0; i <= steps; ++i) starts[i] = (extent - side) * i / steps;
  }
  for (int64_t i = 0; i < side; ++i) {
    const double distance = (i - (side - 1) / 2.0) / (side * kDeviation);
    bell[i] = static_cast<float>(std::exp(-distance * distance / 2));
    for (const int64_t start : starts) {
      if (start + i >= 0 && start + i < extent) total[start + i] += bell[i];
    }
  }
}

SlidingWindows::SlidingWindows(const Windows& windows, std::span<const VolumeLayout> volumes,
                               std::filesystem::path scratch_folder)
    : windows_(windows), scratch_folder_(std::move(scratch_folder)) {
  const Sizes sizes(windows, volumes);
  patches_.resize(sizes.patches);
  probabilities_.resize(sizes.probabilities);
  slab_.resize(sizes.slab);
  row_.resize(sizes.row);
  plane_.reserve(sizes.plane);
}

int64_t SlidingWindows::bytes(const Windows& windows, std::span<const VolumeLayout> volumes) {
  const Sizes sizes(windows, volumes);
  return (sizes.patches + sizes.probabilities + sizes.slab + sizes.row + sizes.plane + sizes.axes) * kFloatBytes +
         ArrayVolume::scratch_bytes(windows.patch);
}

int64_t SlidingWindows::batches(const Windows& windows, const VolumeLayout& volume) {
  int64_t count = 1;
  for (int a = 0; a < 3; ++a) count *= windows_along(volume.extent[a], windows.patch[a], windows.overlap);
  return ceil_div(count, windows.batch);
}

void SlidingWindows::lay_out(const VolumeLayout& order) {
  const Extent held = slab_extent(windows_, order);
  const auto strides_of = [&](const Extent& sides) {
    return Extent{sides[1] * sides[2] * windows_.classes, sides[2] * windows_.classes, windows_.classes};
  };
  file_.reset();
  if (needs_file(windows_, order)) file_ = nameless_file(scratch_folder_);
  const Extent strides = file_ ? order.stored(strides_of(order.stored(held))) : strides_of(held);
  for (int a = 0; a < 3; ++a) {
    axes_[a] = Axis(order.extent[a], windows_.patch[a], windows_.overlap);
    axes_[a].held = held[a];
    axes_[a].stride = strides[a];
  }
  plane_.resize(order.plane_voxels() * windows_.classes);
  for (int64_t place = 0; file_ && place < order.stored(held)[0]; ++place) clear_plane_in_file(place);
}

// A weight is a product over the axes, and so is the sum of the weights at a voxel. Each can then be divided by that
// sum as it is used, and the slab needs no map of sums.
SlidingWindows::Places SlidingWindows::places_of(const Extent& start) const {
  Places places;
  int64_t stride = windows_.classes;
  for (int a = 2; a >= 0; stride *= windows_.patch[a--]) {
    const Axis& axis = axes_[a];
    for (int64_t i = 0; i < windows_.patch[a]; ++i) {
      const int64_t at = start[a] + i;
      if (at < 0 || at >= std::ssize(axis.total)) continue;
      places[a].push_back({i * stride, at % axis.held * axis.stride, axis.bell[i] / axis.total[at]});
    }
  }
  return places;
}

void SlidingWindows::add_in_memory(const Places& places, std::span<const float> probabilities) {
  for (const Place& d : places[0]) {
    for (const Place& h : places[1]) {
      const float* from = &probabilities[d.from + h.from];
      float* to = &slab_[d.to + h.to];
      for (const Place& w : places[2]) {
        add_scaled(d.weight * h.weight * w.weight, from + w.from, windows_.classes, to + w.to);
      }
    }
  }
}

void SlidingWindows::add_in_file(const VolumeLayout& order, const Places& places,
                                 std::span<const float> probabilities) {
  const std::vector<Place>& columns = places[order.reversed ? 0 : 2];
  const std::span sums = std::span(row_).first(columns.size() * windows_.classes);
  for (const Place& plane : places[order.reversed ? 2 : 0]) {
    for (const Place& h : places[1]) {
      const int64_t offset = (plane.to + h.to + columns.front().to) * kFloatBytes;
      file_.value().read_at(offset, std::as_writable_bytes(sums));
      for (const Place& column : columns) {
        // The same order of factors as in memory gives the same bits.
        const Place& d = order.reversed ? column : plane;
        const Place& w = order.reversed ? plane : column;
        add_scaled(d.weight * h.weight * w.weight, &probabilities[d.from + h.from + w.from], windows_.classes,
                   &sums[column.to - columns.front().to]);
      }
      file_.value().write_at(offset, std::as_bytes(sums));
    }
  }
}

void SlidingWindows::clear_plane_in_file(int64_t place) {
  std::ranges::fill(plane_, 0);
  file_.value().write_at(place * std::ssize(plane_) * kFloatBytes, std::as_bytes(std::span(plane_)));
}

// Leaves zeros in the slab, for the plane that comes to lie there next.
void SlidingWindows::give_plane(const VolumeLayout& order, int64_t plane, const PlaneSink& sink) {
  const Extent sides = order.stored({axes_[0].held, axes_[1].held, axes_[2].held});
  const Extent strides = order.stored({axes_[0].stride, axes_[1].stride, axes_[2].stride});
  const int64_t place = plane % sides[0];
  if (file_) {
    file_->read_at(place * strides[0] * kFloatBytes, std::as_writable_bytes(std::span(plane_)));
    sink(plane_);
    if (plane + sides[0] < order.planes()) clear_plane_in_file(place);
    return;
  }
  float* to = plane_.data();
  for (int64_t row = 0; row < sides[1]; ++row) {
    for (int64_t column = 0; column < sides[2]; ++column) {
      float* from = &slab_[place * strides[0] + row * strides[1] + column * strides[2]];
      for (int64_t k = 0; k < windows_.classes; ++k) *to++ = std::exchange(from[k], 0);
    }
  }
  sink(plane_);
}

void SlidingWindows::run(const PreparedImage& image, const VolumeLayout& order, const PatchModel& model,
                         const PlaneSink& sink) {
  lay_out(order);
  const Extent counts{std::ssize(axes_[0].starts), std::ssize(axes_[1].starts), std::ssize(axes_[2].starts)};
  const auto start_of = [&, stored = order.stored(counts)](int64_t window) {
    const Extent at =
        order.stored({window / stored[2] / stored[1], window / stored[2] % stored[1], window % stored[2]});
    return Extent{axes_[0].starts[at[0]], axes_[1].starts[at[1]], axes_[2].starts[at[2]]};
  };
  int64_t finished = 0;
  const auto finish_planes_before = [&](int64_t end) {
    for (; finished < end; ++finished) give_plane(order, finished, sink);
  };
  const auto slot = [&](std::vector<float>& batch, int64_t index) {
    const int64_t size = std::ssize(batch) / windows_.batch;
    return std::span(batch).subspan(index * size, size);
  };
  for (int64_t first = 0; first < voxels_in(counts); first += windows_.batch) {
    const int64_t count = std::min(windows_.batch, voxels_in(counts) - first);
    for (int64_t i = 0; i < count; ++i) image.read({start_of(first + i), windows_.patch}, slot(patches_, i), scratch_);
    for (int64_t i = count; i < windows_.batch; ++i) std::ranges::fill(slot(patches_, i), 0);
    model(patches_, probabilities_);
    for (int64_t i = 0; i < count; ++i) {
      const Extent start = start_of(first + i);
      finish_planes_before(order.stored(start)[0]);
      const Places places = places_of(start);
      file_ ? add_in_file(order, places, slot(probabilities_, i)) : add_in_memory(places, slot(probabilities_, i));
    }
  }
  finish_planes_before(order.planes());
  file_.reset();
}

}  // namespace traind
