#include "engine/tasks/segmentation/sliding_windows.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "engine/tensor/arithmetic.h"

namespace traind {
namespace {

// As a share of the side. MLPerf takes the cube root of a Gaussian whose deviation is an eighth.
constexpr double kDeviation = std::numbers::sqrt3 / 8;

Extent slab_extent(const Windows& windows, const VolumeLayout& volume) {
  Extent stored = volume.stored();
  stored[0] = std::min(stored[0], volume.stored(windows.patch)[0]);
  return volume.stored(stored);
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
      slab = std::max(slab, voxels_in(slab_extent(windows, volume)) * windows.classes);
      plane = std::max(plane, volume.plane_voxels() * windows.classes);
      // At most, each position has a total and a start.
      axes = std::max(axes, 3 * (volume.extent[0] + volume.extent[1] + volume.extent[2]));
    }
  }

  int64_t patches;
  int64_t probabilities;
  int64_t slab = 0;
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

SlidingWindows::SlidingWindows(const Windows& windows, std::span<const VolumeLayout> volumes) : windows_(windows) {
  const Sizes sizes(windows, volumes);
  patches_.resize(sizes.patches);
  probabilities_.resize(sizes.probabilities);
  slab_.resize(sizes.slab);
  plane_.reserve(sizes.plane);
}

int64_t SlidingWindows::bytes(const Windows& windows, std::span<const VolumeLayout> volumes) {
  const Sizes sizes(windows, volumes);
  return (sizes.patches + sizes.probabilities + sizes.slab + sizes.plane + sizes.axes) * int64_t{sizeof(float)} +
         ArrayVolume::scratch_bytes(windows.patch);
}

int64_t SlidingWindows::batches(const Windows& windows, const VolumeLayout& volume) {
  int64_t count = 1;
  for (int a = 0; a < 3; ++a) count *= windows_along(volume.extent[a], windows.patch[a], windows.overlap);
  return ceil_div(count, windows.batch);
}

// A weight is a product over the axes, and so is the sum of the weights at a voxel. Each can then be divided by that
// sum as it is used, and the slab needs no map of sums.
void SlidingWindows::add(const Extent& start, std::span<const float> probabilities) {
  struct Place {
    int64_t from;
    int64_t to;
    float weight;
  };
  const int64_t classes = windows_.classes;
  std::array<std::vector<Place>, 3> places;
  int64_t stride = classes;
  for (int a = 2; a >= 0; stride *= windows_.patch[a--]) {
    const Axis& axis = axes_[a];
    for (int64_t i = 0; i < windows_.patch[a]; ++i) {
      const int64_t at = start[a] + i;
      if (at < 0 || at >= std::ssize(axis.total)) continue;
      places[a].push_back({i * stride, at % axis.held * axis.stride, axis.bell[i] / axis.total[at]});
    }
  }
  for (const Place& d : places[0]) {
    for (const Place& h : places[1]) {
      const float* from = &probabilities[d.from + h.from];
      float* to = &slab_[d.to + h.to];
      for (const Place& w : places[2]) {
        const float weight = d.weight * h.weight * w.weight;
        for (int64_t k = 0; k < classes; ++k) to[w.to + k] += weight * from[w.from + k];
      }
    }
  }
}

// Leaves zeros in the slab, for the plane that comes to lie there next.
void SlidingWindows::take_plane(const VolumeLayout& order, int64_t plane) {
  const Extent sides = order.stored({axes_[0].held, axes_[1].held, axes_[2].held});
  const Extent strides = order.stored({axes_[0].stride, axes_[1].stride, axes_[2].stride});
  float* to = plane_.data();
  for (int64_t row = 0; row < sides[1]; ++row) {
    for (int64_t column = 0; column < sides[2]; ++column) {
      float* from = &slab_[plane % sides[0] * strides[0] + row * strides[1] + column * strides[2]];
      for (int64_t k = 0; k < windows_.classes; ++k) *to++ = std::exchange(from[k], 0);
    }
  }
}

void SlidingWindows::run(const PreparedImage& image, const VolumeLayout& order, const PatchModel& model,
                         const PlaneSink& sink) {
  const Extent held = slab_extent(windows_, order);
  Extent counts;
  int64_t stride = windows_.classes;
  for (int a = 2; a >= 0; stride *= held[a--]) {
    axes_[a] = Axis(order.extent[a], windows_.patch[a], windows_.overlap);
    axes_[a].held = held[a];
    axes_[a].stride = stride;
    counts[a] = std::ssize(axes_[a].starts);
  }
  plane_.resize(order.plane_voxels() * windows_.classes);

  const auto start_of = [&, stored = order.stored(counts)](int64_t window) {
    const Extent at =
        order.stored({window / stored[2] / stored[1], window / stored[2] % stored[1], window % stored[2]});
    return Extent{axes_[0].starts[at[0]], axes_[1].starts[at[1]], axes_[2].starts[at[2]]};
  };
  int64_t finished = 0;
  const auto finish_planes_before = [&](int64_t end) {
    for (; finished < end; ++finished) {
      take_plane(order, finished);
      sink(plane_);
    }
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
      add(start, slot(probabilities_, i));
    }
  }
  finish_planes_before(order.planes());
}

}  // namespace traind
