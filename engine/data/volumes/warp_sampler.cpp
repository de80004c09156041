#include "engine/data/volumes/warp_sampler.h"

#include <algorithm>
#include <cmath>

namespace traind {
namespace {

// Offsets within a box are computed as floats, which hold whole numbers of this size exactly.
constexpr int64_t kMostBoxValues = int64_t{1} << 21;
constexpr int64_t kMostBoxSide = 4096;
// A box of this many patches holds the usual warps whole.
constexpr int64_t kPatchesPerBox = 4;
// A single voxel's box must fit.
constexpr int64_t kLeastBoxVoxels = 64;
// Covers the rounding of places, in voxels.
constexpr double kMargin = 0.05;

constexpr int64_t kMostControlPoints = kMostIntervals + 3;
// The voxels of a row that are located at a time.
constexpr int kRun = 256;

int64_t box_voxels(const Extent& size, int64_t channels) {
  return std::max(std::min(kPatchesPerBox * voxels_in(size), kMostBoxValues / channels), kLeastBoxVoxels);
}

// The control points that reach one position along an axis.
struct SplineWeights {
  SplineWeights(int64_t position, int64_t side, int64_t control_points) {
    if (control_points == 1) return;
    const double along = (position + 0.5) / side * (control_points - 3);
    first = static_cast<int64_t>(along);
    count = 4;
    const float t = along - first;
    const float s = 1 - t;
    weights = {s * s * s / 6, 2.0F / 3 - t * t * (1 - t / 2), 2.0F / 3 - s * s * (1 - s / 2), t * t * t / 6};
  }

  // Evaluates the spline along the first axis of `controls`, each of whose entries is `size` values.
  void blend(const float* controls, int64_t size, float* to) const {
    std::fill_n(to, size, 0);
    for (int i = 0; i < count; ++i) {
      for (int64_t j = 0; j < size; ++j) to[j] += weights[i] * controls[(first + i) * size + j];
    }
  }

  int64_t first = 0;
  int count = 1;
  std::array<float, 4> weights{1};
};

float blend(float from, float to, float share) { return from + share * (to - from); }

}  // namespace

// The reading of one patch.
class WarpSampler::Pass {
 public:
  Pass(WarpSampler& sampler, const PreparedCase& source, const Extent& start, const Warp& warp, std::span<float> image,
       std::span<uint8_t> labels, std::vector<float>& scratch)
      : sampler_(sampler),
        size_(sampler.size_),
        source_(source),
        start_(start),
        warp_(warp),
        image_(image),
        labels_(labels),
        scratch_(scratch) {
    std::ranges::stable_partition(axes_, [&](int axis) { return warp.is_free[axis]; });
    if (warp.controls.empty()) return;
    for (size_t i = 0; i < warp.controls.size(); ++i) {
      most_shift_[i % 3] = std::max<double>(most_shift_[i % 3], std::abs(warp.controls[i]));
    }
    std::ranges::fill(sampler.column_weights_, 0);
    for (int64_t w = 0; w < size_[2]; ++w) {
      const SplineWeights spline = weights_at(2, w);
      for (int i = 0; i < spline.count; ++i) {
        sampler.column_weights_[(spline.first + i) * size_[2] + w] = spline.weights[i];
      }
    }
  }

  // `tile` is a part of the patch. It is halved until the box that it shows fits.
  void fill(const Patch& tile) {
    box_ = box_of(tile);
    const int64_t voxels = voxels_in(box_.size);
    if (std::ranges::max(box_.size) > kMostBoxSide || voxels > std::ssize(sampler_.box_labels_)) {
      const auto axis = std::ranges::max_element(tile.size) - tile.size.begin();
      Patch half = tile;
      half.size[axis] /= 2;
      fill(half);
      half.start[axis] += half.size[axis];
      half.size[axis] = tile.size[axis] - half.size[axis];
      return fill(half);
    }
    source_.image.read(box_, std::span(sampler_.box_image_).first(voxels * sampler_.channels_), scratch_);
    source_.read_labels(box_, std::span(sampler_.box_labels_).first(voxels), scratch_);
    strides_ = {box_.size[1] * box_.size[2], box_.size[2], 1};
    for (int64_t d = tile.start[0]; d < tile.start[0] + tile.size[0]; ++d) {
      enter_plane(d);
      for (int64_t h = tile.start[1]; h < tile.start[1] + tile.size[1]; ++h) {
        enter_row(h);
        for (int64_t w = tile.start[2], end = w + tile.size[2]; w < end; w += kRun) {
          fill_run({d, h, w}, static_cast<int>(std::min<int64_t>(kRun, end - w)));
        }
      }
    }
  }

 private:
  using Run = std::array<float, kRun>;

  SplineWeights weights_at(int axis, int64_t position) const {
    return {position, size_[axis], warp_.control_points[axis]};
  }
  void enter_plane(int64_t d) {
    if (warp_.controls.empty()) return;
    const int64_t values = 3 * warp_.control_points[1] * warp_.control_points[2];
    weights_at(0, d).blend(warp_.controls.data(), values, plane_controls_.data());
  }
  void enter_row(int64_t h) {
    if (warp_.controls.empty()) return;
    weights_at(1, h).blend(plane_controls_.data(), 3 * warp_.control_points[2], row_controls_.data());
  }

  // Where in the case a voxel of the patch lies along `axis`, without the shift.
  double place_of(const Extent& voxel, int axis) const {
    double place = start_[axis] + (size_[axis] - 1) / 2.0;
    for (int i = 0; i < 3; ++i) place += warp_.matrix[axis][i] * (voxel[i] - (size_[i] - 1) / 2.0);
    return place;
  }

  // Holds every voxel that the tile is interpolated from. One layer of padding stands for all that is outside the case.
  Patch box_of(const Patch& tile) {
    Extent middle{};
    // How many of the spline's intervals a voxel of the tile is from its middle at the most, over all axes.
    double intervals = 0;
    for (int axis = 0; axis < 3; ++axis) {
      const int64_t half = tile.size[axis] / 2;
      middle[axis] = tile.start[axis] + half;
      intervals += 1.0 * half / size_[axis] * std::max<int64_t>(warp_.control_points[axis] - 3, 0);
    }
    std::array<float, 3> shift{};
    enter_plane(middle[0]);
    enter_row(middle[1]);
    if (!warp_.controls.empty()) weights_at(2, middle[2]).blend(row_controls_.data(), 3, shift.data());

    Patch box;
    for (int axis = 0; axis < 3; ++axis) {
      const double most = most_shift_[axis];
      const double margin = warp_.is_free[axis] ? kMargin : 0;
      double low = place_of(tile.start, axis) - margin + std::max(-most, shift[axis] - 2 * most * intervals);
      double high = place_of(tile.start, axis) + margin + std::min(most, shift[axis] + 2 * most * intervals);
      for (int i = 0; i < 3; ++i) {
        const double across = warp_.matrix[axis][i] * (tile.size[i] - 1);
        (across < 0 ? low : high) += across;
      }
      const int64_t extent = source_.image.layout().extent[axis];
      const int64_t first = std::clamp<double>(std::floor(low), -1, extent - 1);
      const int64_t last =
          std::clamp<double>(std::ceil(high), std::max<int64_t>(first + warp_.is_free[axis], 0), extent);
      box.start[axis] = first;
      box.size[axis] = last - first + 1;
    }
    return box;
  }

  // Sets `corners_`, `nearest_` and `shares_` for `count` voxels of the current row.
  void locate(const Extent& first, int count) {
    std::fill_n(corners_.begin(), count, 0);
    std::fill_n(nearest_.begin(), count, 0);
    for (int axis = 0; axis < 3; ++axis) {
      if (box_.size[axis] == 1) continue;
      Run& places = shares_[axis];
      const float origin = place_of(first, axis) - box_.start[axis];
      const float step = warp_.matrix[axis][2];
      for (int i = 0; i < count; ++i) places[i] = origin + step * i;
      for (int64_t point = 0; most_shift_[axis] > 0 && point < warp_.control_points[2]; ++point) {
        const float control = row_controls_[3 * point + axis];
        const float* weights = &sampler_.column_weights_[point * size_[2] + first[2]];
        for (int i = 0; i < count; ++i) places[i] += control * weights[i];
      }
      const float last = box_.size[axis] - 1;
      const float last_corner = last - warp_.is_free[axis];
      const float stride = strides_[axis];
      for (int i = 0; i < count; ++i) {
        const float place = std::min(std::max(places[i], 0.0F), last);
        const float corner = std::min<float>(static_cast<int32_t>(place), last_corner);
        places[i] = place - corner;
        corners_[i] += corner * stride;
        nearest_[i] += (place - corner < 0.5F ? corner : corner + 1) * stride;
      }
    }
  }

  void fill_run(const Extent& first, int count) {
    locate(first, count);
    const int64_t offset = (first[0] * size_[1] + first[1]) * size_[2] + first[2];
    const uint8_t* classes = sampler_.box_labels_.data();
    uint8_t* labels = &labels_[offset];
    for (int i = 0; i < count; ++i) labels[i] = classes[static_cast<int32_t>(nearest_[i])];
    for (int64_t channel = 0; channel < sampler_.channels_; ++channel) {
      const float* from = &sampler_.box_image_[channel];
      float* to = &image_[offset * sampler_.channels_ + channel];
      warp_.is_free[axes_[2]] ? interpolate<true>(from, to, count) : interpolate<false>(from, to, count);
    }
  }

  template <bool kIsTrilinear>
  void interpolate(const float* from, float* to, int count) const {
    const int64_t channels = sampler_.channels_;
    const auto step_along = [&](int axis) { return warp_.is_free[axis] ? strides_[axis] * channels : 0; };
    const std::array steps{step_along(axes_[0]), step_along(axes_[1]), step_along(axes_[2])};
    const std::array shares{shares_[axes_[0]].data(), shares_[axes_[1]].data(), shares_[axes_[2]].data()};
    for (int i = 0; i < count; ++i) {
      const auto line = [&](const float* at) { return blend(at[0], at[steps[0]], shares[0][i]); };
      const auto square = [&](const float* at) { return blend(line(at), line(at + steps[1]), shares[1][i]); };
      const float* corner = from + static_cast<int32_t>(corners_[i]) * channels;
      to[i * channels] = kIsTrilinear ? blend(square(corner), square(corner + steps[2]), shares[2][i]) : square(corner);
    }
  }

  WarpSampler& sampler_;
  const Extent size_;
  const PreparedCase& source_;
  const Extent start_;
  const Warp& warp_;
  const std::span<float> image_;
  const std::span<uint8_t> labels_;
  std::vector<float>& scratch_;
  // The free ones come first.
  std::array<int, 3> axes_{0, 1, 2};
  std::array<double, 3> most_shift_{};

  Patch box_;
  Extent strides_{};
  // The spline, evaluated along D and then along H.
  std::array<float, 3 * kMostControlPoints * kMostControlPoints> plane_controls_{};
  std::array<float, 3 * kMostControlPoints> row_controls_{};
  // For each voxel of a run: the offsets in the box of the first voxel around it and of the nearest, and how far it is
  // from the first along each axis.
  Run corners_{};
  Run nearest_{};
  std::array<Run, 3> shares_{};
};

WarpSampler::WarpSampler(const Extent& size, int64_t channels)
    : size_(size),
      channels_(channels),
      box_image_(box_voxels(size, channels) * channels),
      box_labels_(box_voxels(size, channels)),
      column_weights_(kMostControlPoints * size[2]) {}

int64_t WarpSampler::bytes(const Extent& size, int64_t channels) {
  const int64_t controls = 3 * kMostControlPoints * kMostControlPoints * kMostControlPoints;
  const int64_t floats = box_voxels(size, channels) * channels + kMostControlPoints * size[2] + controls;
  return floats * int64_t{sizeof(float)} + box_voxels(size, channels);
}

void WarpSampler::read(const PreparedCase& source, const Extent& start, const Warp& warp, std::span<float> image,
                       std::span<uint8_t> labels, std::vector<float>& scratch) {
  Pass(*this, source, start, warp, image, labels, scratch).fill({.size = size_});
}

}  // namespace traind
