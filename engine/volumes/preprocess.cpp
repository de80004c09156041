#include "engine/volumes/preprocess.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "engine/volumes/labels.h"
#include "engine/volumes/resampler.h"

namespace traind {
namespace {

// Merges planes with Chan's formula.
class RunningMoments {
 public:
  void add(std::span<const float> values) {
    double count = 0;
    double sum = 0;
    for (const float value : values) {
      if (!std::isfinite(value)) continue;
      ++count;
      sum += value;
    }
    if (count == 0) return;
    const double mean = sum / count;
    for (const float value : values) {
      if (std::isfinite(value)) squares_ += (value - mean) * (value - mean);
    }
    const double shift = mean - mean_;
    const double share = count / (count_ + count);
    squares_ += shift * shift * count_ * share;
    mean_ += shift * share;
    count_ += count;
  }

  // A constant channel becomes zeros.
  ChannelMoments result() const { return {mean_, squares_ > 0 ? std::sqrt(squares_ / count_) : 1}; }

 private:
  double count_ = 0;
  double mean_ = 0;
  double squares_ = 0;
};

VolumeLayout nifti_order(const Extent& extent) { return {.extent = extent, .reversed = true}; }

void write_header(File& to, std::string_view dtype, int64_t channels, const Extent& extent) {
  write_npy_header(to, dtype, std::array{channels, extent[2], extent[1], extent[0]});
}

}  // namespace

Extent resampled_extent(const NiftiVolume& source, const Preprocessing& preprocessing) {
  const VolumeLayout& layout = source.layout();
  if (!preprocessing.spacing) return layout.extent;
  const Spacing& spacing = *preprocessing.spacing;
  std::array<double, 3> sides{};
  for (int axis = 0; axis < 3; ++axis) {
    sides[axis] = std::max(1.0, std::round(layout.extent[axis] * source.spacing()[axis] / spacing[axis]));
  }
  require_within_limits(fmt::format("{}, resampled from {:g} mm to {:g} mm,", source.name(),
                                    fmt::join(source.spacing(), " x "), fmt::join(spacing, " x ")),
                        sides, layout.channels);
  return {std::llround(sides[0]), std::llround(sides[1]), std::llround(sides[2])};
}

void check_preprocessing(const Preprocessing& preprocessing) {
  const auto& [spacing, clip, mean, deviation] = preprocessing;
  const auto positive = [](double value) { return value > 0; };
  if (spacing && !std::ranges::all_of(*spacing, positive)) {
    refuse("data.spacing is [{}], and each must be above 0", fmt::join(*spacing, ", "));
  }
  if (clip && (*clip)[0] >= (*clip)[1]) {
    refuse("data.clip is [{}], and the lower bound must come first", fmt::join(*clip, ", "));
  }
  if (mean.empty() != deviation.empty()) {
    refuse("give both data.mean and data.std, or neither to standardise each case by itself");
  }
  if (!std::ranges::all_of(deviation, positive)) {
    refuse("data.std is [{}], and must be above 0", fmt::join(deviation, ", "));
  }
}

void check_channels(const Preprocessing& preprocessing, int64_t channels) {
  for (const auto& [field, count] :
       {std::pair("mean", std::ssize(preprocessing.mean)), std::pair("std", std::ssize(preprocessing.deviation))}) {
    if (count <= 1 || count == channels) continue;
    refuse("data.{} has {} values, and the volumes have {} channels; give one, or one for each", field, count,
           channels);
  }
}

void write_image(NiftiVolume& source, const Extent& extent, const Preprocessing& preprocessing, File& to) {
  const VolumeLayout& layout = source.layout();
  write_header(to, "<f4", layout.channels, extent);
  Resampler resampler(layout.stored(), layout.stored(extent), 1, Resampler::Method::kTrilinear);
  std::vector<float> plane(layout.plane_voxels());
  std::vector<ChannelMoments> moments(layout.channels);
  for (ChannelMoments& channel : moments) {
    RunningMoments running;
    for (int64_t done = 0; done < layout.planes(); ++done) {
      source.read_next(plane);
      resampler.push(plane, [&](std::span<float> values) {
        if (const auto& clip = preprocessing.clip) {
          for (float& value : values) value = std::clamp<float>(value, (*clip)[0], (*clip)[1]);
        }
        running.add(values);
        to.write(std::as_bytes(values));
      });
    }
    channel = running.result();
  }
  to.write(std::as_bytes(std::span(moments)));
}

void write_labels(NiftiVolume& source, const Extent& extent, File& to) {
  const VolumeLayout& layout = source.layout();
  write_header(to, "|u1", 1, extent);
  Resampler resampler(layout.stored(), layout.stored(extent), 1, Resampler::Method::kNearest);
  std::vector<float> plane(layout.plane_voxels());
  std::vector<uint8_t> bytes(nifti_order(extent).plane_voxels());
  for (int64_t done = 0; done < layout.planes(); ++done) {
    source.read_next(plane);
    check_labels(plane, source.name());
    resampler.push(plane, [&](std::span<float> labels) {
      std::ranges::copy(labels, bytes.begin());
      to.write(std::as_bytes(std::span(bytes)));
    });
  }
}

int64_t preprocessing_bytes(const Extent& source, const Extent& extent) {
  const VolumeLayout from = nifti_order(source);
  const VolumeLayout to = nifti_order(extent);
  return VolumeFile::kBytes + from.plane_voxels() * int64_t{sizeof(float)} +
         Resampler::bytes(from.stored(), to.stored(), 1) + to.plane_voxels();
}

std::vector<ChannelMoments> read_moments(const File& image, int64_t channels) {
  std::vector<ChannelMoments> moments(channels);
  const std::span bytes = std::as_writable_bytes(std::span(moments));
  image.read_at(image.size() - std::ssize(bytes), bytes);
  return moments;
}

}  // namespace traind
