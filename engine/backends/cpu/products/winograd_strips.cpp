#include "engine/backends/cpu/products/winograd_strips.h"

namespace traind::cpu {
namespace {

constexpr int64_t kStripFloats = 1024;  // In each of a strip's rows, unless two tiles need more.

int64_t row_floats(int64_t channels) { return std::max(kStripFloats, 2 * kMostPoints * channels); }

bool is_within(int64_t position, int64_t extent) { return position >= 0 && position < extent; }

}  // namespace

Volume Volume::dense(const float* data, const Triple& extent, int64_t channels, const Triple& padding) {
  const Triple strides{extent[1] * extent[2] * channels, extent[2] * channels, channels};
  return {const_cast<float*>(data), channels, extent[0] * strides[0], extent, strides, padding};
}

Volume Volume::part(Range channel_range) const {
  Volume result = *this;
  result.data += channel_range.begin;
  result.channels = channel_range.end - channel_range.begin;
  return result;
}

Volume Volume::mirrored() const {
  Volume result = *this;
  for (int axis = 0; axis < 3; ++axis) {
    result.data += (extent[axis] - 1) * strides[axis];
    result.strides[axis] = -strides[axis];
  }
  return result;
}

int64_t StripTransformer::scratch_floats(int64_t channels) {
  return kMostPoints * row_floats(round_up(channels, kLineFloats));
}

// `patch` is how many pixels a tile spans in the volume.
template <typename Visit>
void StripTransformer::for_each_strip(const Job& job, int64_t patch, Visit visit) const {
  const auto& [size, count] = job.tiling;
  const Volume& volume = job.volume;
  const int64_t channels = round_up(volume.channels, lanes_);
  const int64_t longest = even_block(count[2], (row_floats(channels) / channels - patch) / size[2] + 1);
  int64_t sample = job.tiles.begin / job.tiling.per_sample();
  Triple at{job.tiles.begin / count[2] / count[1] % count[0], job.tiles.begin / count[2] % count[1],
            job.tiles.begin % count[2]};
  for (int64_t tile = job.tiles.begin; tile < job.tiles.end;) {
    Strip strip{.sample = volume.data + sample * volume.sample_stride,
                .tiles = std::min({longest, count[2] - at[2], job.tiles.end - tile}),
                .in_plane = job.plane.data + (tile - job.tiles.begin) * job.plane.tile_stride};
    for (int axis = 0; axis < 3; ++axis) strip.corner[axis] = at[axis] * size[axis] - volume.padding[axis];
    strip.width = (strip.tiles - 1) * size[2] + patch;
    strip.inside = {std::clamp<int64_t>(-strip.corner[2], 0, strip.width),
                    std::clamp<int64_t>(volume.extent[2] - strip.corner[2], 0, strip.width)};
    visit(strip, channels);

    tile += strip.tiles;
    at[2] += strip.tiles;
    for (int axis = 2; axis >= 0 && at[axis] == count[axis]; --axis) {
      at[axis] = 0;
      ++(axis > 0 ? at[axis - 1] : sample);
    }
  }
}

// The one place where a tensor is read. It transforms along the depth as it copies.
void StripTransformer::gather(const Job& job, const Strip& strip, int64_t row, float* to) const {
  const Volume& volume = job.volume;
  const Coefficients& depth = (depth_.*job.stage).coefficients;
  const auto [begin, end] = strip.inside;
  const int64_t y = strip.corner[1] + row;
  const int64_t channels = round_up(volume.channels, lanes_);
  std::array<Summand, kMostPoints> terms;
  size_t count = 0;
  for (int i = 0; i < depth.inputs && begin < end && is_within(y, volume.extent[1]); ++i) {
    const int64_t z = strip.corner[0] + i;
    const float weight = depth.at[job.depth_point][i];
    if (weight == 0 || !is_within(z, volume.extent[0])) continue;
    const int64_t offset =
        z * volume.strides[0] + y * volume.strides[1] + (strip.corner[2] + begin) * volume.strides[2];
    terms[count++] = {weight, strip.sample + offset, volume.strides[2]};
  }
  if (count == 0) {
    std::fill_n(to, strip.width * channels, 0.0F);
    return;
  }
  std::fill_n(to, begin * channels, 0.0F);
  ops_.combine({terms.data(), count}, end - begin, volume.channels, to + begin * channels, channels);
  std::fill(to + end * channels, to + strip.width * channels, 0.0F);
}

// The one place where a tensor is written.
void StripTransformer::scatter(const Job& job, const Strip& strip, int64_t row, const float* from,
                               bool accumulate) const {
  const Volume& volume = job.volume;
  const Coefficients& depth = (depth_.*job.stage).coefficients;
  const int64_t y = strip.corner[1] + row;
  for (int i = 0; i < depth.outputs && strip.corner[0] + i < volume.extent[0] && y < volume.extent[1]; ++i) {
    const auto& weights = depth.at[i];
    if (weights[job.depth_point] == 0) continue;
    const bool is_first =
        !accumulate && std::all_of(weights.begin(), weights.begin() + job.depth_point, [](float w) { return w == 0; });
    float* to = strip.sample + (strip.corner[0] + i) * volume.strides[0] + y * volume.strides[1] +
                strip.corner[2] * volume.strides[2];
    const std::array<Summand, 2> terms{
        {{weights[job.depth_point], from, round_up(volume.channels, lanes_)}, {1, to, volume.strides[2]}}};
    ops_.combine(std::span(terms).first(is_first ? 1 : 2), strip.inside.end, volume.channels, to, volume.strides[2]);
  }
}

void StripTransformer::to_points(const Job& job) const {
  const Transform& transform = side_.*job.stage;
  const int inputs = transform.coefficients.inputs;
  const int points = transform.coefficients.outputs;
  for_each_strip(job, inputs, [&](const Strip& strip, int64_t channels) {
    const int64_t row_stride = strip.width * channels;
    for (int row = 0; row < inputs; ++row) gather(job, strip, row, job.scratch + row * row_stride);
    transform.apply({job.scratch, row_stride}, {job.scratch, row_stride}, row_stride, 1);
    for (int row = 0; row < points; ++row) {
      transform.apply(
          {job.scratch + row * row_stride, channels, job.tiling.size[2] * channels},
          {strip.in_plane + row * points * job.plane.point_stride, job.plane.point_stride, job.plane.tile_stride},
          channels, strip.tiles);
    }
  });
}

void StripTransformer::from_points(const Job& job, bool accumulate) const {
  const Transform& transform = side_.*job.stage;
  const int points = transform.coefficients.inputs;
  const int outputs = transform.coefficients.outputs;
  for_each_strip(job, outputs, [&](const Strip& strip, int64_t channels) {
    const int64_t row_stride = strip.width * channels;
    for (int row = 0; row < points; ++row) {
      transform.apply(
          {strip.in_plane + row * points * job.plane.point_stride, job.plane.point_stride, job.plane.tile_stride},
          {job.scratch + row * row_stride, channels, outputs * channels}, channels, strip.tiles);
    }
    transform.apply({job.scratch, row_stride}, {job.scratch, row_stride}, row_stride, 1);
    for (int row = 0; row < outputs; ++row) scatter(job, strip, row, job.scratch + row * row_stride, accumulate);
  });
}

}  // namespace traind::cpu
