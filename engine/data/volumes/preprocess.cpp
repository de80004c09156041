#include "engine/data/volumes/preprocess.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "engine/data/volumes/reorienter.h"
#include "engine/data/volumes/resampler.h"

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

// Has `read` fill the planes of one channel, and gives `sink` those on the new grid.
void regrid(const VolumeLayout& layout, const PlaneSink& read, const Regridding& regridding, Resampler::Method method,
            const std::filesystem::path& scratch_folder, const PlaneSink& sink) {
  const auto& [turn, extent] = regridding;
  // Turning comes first, so that the result does not depend on the stored order in any bit.
  Reorienter reorienter(layout.extent, turn, scratch_folder);
  Resampler resampler(layout.stored(turn.permuted(layout.extent)), layout.stored(extent), 1, method);
  const PlaneSink resample = [&](std::span<float> turned) { resampler.push(turned, sink); };
  std::vector<float> plane(layout.plane_voxels());
  for (int64_t done = 0; done < layout.planes(); ++done) {
    read(plane);
    reorienter.push(plane, resample);
  }
}

}  // namespace

Regridding regridding_of(const std::string& name, const Geometry& image, int64_t channels,
                         const Preprocessing& preprocessing) {
  const Turn turn = turn_between(orientation_of(image), preprocessing.orientation);
  const Extent extent = turn.permuted(image.extent);
  const Spacing from = turn.permuted(image.spacing);
  const Spacing to = preprocessing.spacing.value_or(from);
  std::array<double, 3> sides{};
  for (int axis = 0; axis < 3; ++axis) sides[axis] = std::max(1.0, std::round(extent[axis] * from[axis] / to[axis]));
  require_within_limits(
      fmt::format("{}, resampled from {:g} mm to {:g} mm,", name, fmt::join(from, " x "), fmt::join(to, " x ")), sides,
      channels);
  return {turn, {std::llround(sides[0]), std::llround(sides[1]), std::llround(sides[2])}};
}

Turn alignment_of(const std::string& part_name, const Geometry& part, const std::string& image_name,
                  const Geometry& image, const Preprocessing& preprocessing) {
  if (preprocessing.orientation == kAsStored) {
    if (part.extent == image.extent) return {};
  } else if (const std::optional<Turn> turn = turn_onto(part, image)) {
    return *turn;
  }
  if (part.extent != image.extent) {
    refuse("{} has {} voxels, and {} has {}; resample it onto that image's grid", part_name, format_extent(part.extent),
           image_name, format_extent(image.extent));
  }
  refuse(
      "by its affine, {} lies elsewhere than {}; if it does, resample it onto that image's grid; if only the affine is "
      "wrong, copy the image's, or set data.orientation to {:?}, which pairs voxels by their indices",
      part_name, image_name, kAsStored);
}

void check_preprocessing(const Preprocessing& preprocessing) {
  const auto& [orientation, spacing, clip, mean, deviation, normalization] = preprocessing;
  const auto positive = [](double value) { return value > 0; };
  if (spacing && !std::ranges::all_of(*spacing, positive)) {
    refuse("data.spacing is [{}], and each must be above 0", fmt::join(*spacing, ", "));
  }
  for (int64_t channel = 0; channel < std::max(std::ssize(clip), std::ssize(normalization)); ++channel) {
    const std::optional<Bounds> bounds = preprocessing.clip_of(channel);
    if (bounds && (*bounds)[0] >= (*bounds)[1]) {
      refuse("data.clip has [{}], and the lower bound must come first", fmt::join(*bounds, ", "));
    }
  }
  if (mean.empty() && std::ranges::count(normalization, Normalization::kFixed) > 0) {
    refuse(R"(data.normalization has "fixed", which needs data.mean and data.std; give them, or use "case")");
  }
  if (mean.empty() != deviation.empty()) {
    refuse("give both data.mean and data.std, or neither to standardise each case by itself");
  }
  if (!std::ranges::all_of(deviation, positive)) {
    refuse("data.std is [{}], and must be above 0", fmt::join(deviation, ", "));
  }
}

void check_channels(const Preprocessing& preprocessing, int64_t channels) {
  const auto check = [&](std::string_view field, int64_t count, std::string_view entries) {
    if (count <= 1 || count == channels) return;
    refuse("data.{} has {} {}, and the volumes have {} channels; give one, or one for each", field, count, entries,
           channels);
  };
  check("clip", std::ssize(preprocessing.clip), "pairs");
  check("mean", std::ssize(preprocessing.mean), "values");
  check("std", std::ssize(preprocessing.deviation), "values");
  check("normalization", std::ssize(preprocessing.normalization), "values");
}

ImageWriter::ImageWriter(int64_t channels, const Extent& extent, const Preprocessing& preprocessing, File& to,
                         SampleType widest)
    : channels_(channels), extent_(extent), preprocessing_(preprocessing), to_(to), type_(widest) {}

void ImageWriter::write_header(const VolumeFile& first) {
  if (first.layout().channels == channels_) type_ = first.sample_type();
  if (!first.is_image() || first.layout().extent != extent_) type_ = SampleType::kF32;
  if (!first.is_image()) return write_npy_header(to_, "<f4", std::array{channels_, extent_[2], extent_[1], extent_[0]});
  const std::string_view whole = type_ == SampleType::kU8 ? "|u1" : "<u2";
  write_npy_header(to_, type_ == SampleType::kF32 ? "<f4" : whole, std::array{channels_, extent_[0], extent_[2]});
}

void ImageWriter::write_samples(std::span<const float> values) {
  const auto narrow = [&]<typename Stored>(Stored /*type*/) {
    narrow_.resize(values.size() * sizeof(Stored));
    std::ranges::transform(values, reinterpret_cast<Stored*>(narrow_.data()), [white = white_of(type_)](float value) {
      return static_cast<Stored>(std::rint(value * white));
    });
  };
  type_ == SampleType::kU8 ? narrow(uint8_t{}) : narrow(uint16_t{});
  to_.write(narrow_);
}

void ImageWriter::add(VolumeFile& source, const Turn& turn) {
  if (moments_.empty()) write_header(source);
  const PlaneSink read = [&](std::span<float> plane) { source.read_next(plane); };
  for (int64_t channel = 0; channel < source.layout().channels; ++channel) {
    RunningMoments running;
    const std::optional<Bounds> clip = preprocessing_.clip_of(std::ssize(moments_));
    const auto write = [&](std::span<float> values) {
      if (type_ != SampleType::kF32) write_samples(values);
      if (clip) {
        for (float& value : values) value = std::clamp<float>(value, (*clip)[0], (*clip)[1]);
      }
      running.add(values);
      if (type_ == SampleType::kF32) to_.write(std::as_bytes(values));
    };
    regrid(source.layout(), read, {turn, extent_}, Resampler::Method::kTrilinear, to_.path().parent_path(), write);
    moments_.push_back(running.result());
  }
  if (std::ssize(moments_) == channels_) to_.write(std::as_bytes(std::span(moments_)));
}

std::vector<ChannelMoments> read_moments(const File& image, int64_t channels) {
  std::vector<ChannelMoments> moments(channels);
  const std::span bytes = std::as_writable_bytes(std::span(moments));
  image.read_at(image.size() - std::ssize(bytes), bytes);
  return moments;
}

void write_classes(const VolumeLayout& source, const PlaneSink& read, const Regridding& regridding, File& to) {
  write_npy_header(to, "|u1", regridding.extent, source.reversed);
  std::vector<std::byte> bytes;
  regrid(source, read, regridding, Resampler::Method::kNearest, to.path().parent_path(), [&](std::span<float> classes) {
    encode_labels(classes, {}, bytes);
    to.write(bytes);
  });
}

int64_t preprocessing_bytes(const VolumeLayout& source, const Regridding& regridding) {
  const Extent to = source.stored(regridding.extent);
  return VolumeFile::kBytes + source.plane_voxels() * int64_t{sizeof(float)} +
         Reorienter::bytes(source.extent, regridding.turn) +
         Resampler::bytes(source.stored(regridding.turn.permuted(source.extent)), to, 1) +
         to[1] * to[2] * (source.reversed ? 1 : int64_t{sizeof(uint16_t)});
}

}  // namespace traind
