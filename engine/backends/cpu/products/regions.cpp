#include "engine/backends/cpu/products/regions.h"

#include <map>

namespace traind::cpu {
namespace {

// The positions along one axis that have the same taps.
struct Band {
  std::vector<int64_t> own;
  std::vector<int64_t> linked;
  std::vector<Region::Link> links;
};

// Positions are multiplied by the pixels of the axes after this one.
std::vector<Band> bands_of(const Window& window, int index, Side side) {
  const WindowAxis& axis = window.axes[index];
  const bool is_output = side == Side::kOutput;
  int64_t own_step = 1;
  int64_t linked_step = 1;
  int64_t tap_step = 1;
  for (const WindowAxis& inner : std::span(window.axes).subspan(index + 1)) {
    own_step *= is_output ? inner.output : inner.input;
    linked_step *= is_output ? inner.input : inner.output;
    tap_step *= inner.kernel;
  }

  std::vector<Band> bands;
  std::map<std::vector<int64_t>, size_t> by_taps;
  for (int64_t position = 0; position < (is_output ? axis.output : axis.input); ++position) {
    const auto reach = [&](int64_t tap) { return is_output ? axis.source(position, tap) : axis.reader(position, tap); };
    std::vector<int64_t> taps;
    for (int64_t tap = 0; tap < axis.kernel; ++tap) {
      if (reach(tap) >= 0) taps.push_back(tap);
    }
    const int64_t first = taps.empty() ? 0 : reach(taps[0]);
    const auto [entry, is_new] = by_taps.try_emplace(taps, bands.size());
    if (is_new) {
      bands.emplace_back();
      for (const int64_t tap : taps) bands.back().links.push_back({tap * tap_step, (reach(tap) - first) * linked_step});
    }
    bands[entry->second].own.push_back(position * own_step);
    bands[entry->second].linked.push_back(first * linked_step);
  }
  return bands;
}

// How many output positions read the input through `tap`.
int64_t readers(const WindowAxis& axis, int64_t tap) {
  const auto before = [&](int64_t source) {
    return std::min(ceil_div(std::max<int64_t>(source + axis.padding - tap * axis.dilation, 0), axis.stride),
                    axis.output);
  };
  return before(axis.input) - before(0);
}

}  // namespace

std::vector<Region> Region::all(const Window& window, Side side, int64_t batch) {
  const std::array bands{bands_of(window, 0, side), bands_of(window, 1, side), bands_of(window, 2, side)};
  std::vector<Region> regions;
  for (const Band& z : bands[0]) {
    for (const Band& y : bands[1]) {
      for (const Band& x : bands[2]) {
        Region& region = regions.emplace_back();
        region.batch_ = batch;
        region.pixels_ = std::ssize(z.own) * std::ssize(y.own) * std::ssize(x.own);
        region.own_ = {z.own, y.own, x.own};
        region.linked_ = {z.linked, y.linked, x.linked};
        for (const Link& i : z.links) {
          for (const Link& j : y.links) {
            for (const Link& k : x.links) {
              region.links_.push_back({i.tap + j.tap + k.tap, i.distance + j.distance + k.distance});
            }
          }
        }
      }
    }
  }
  return regions;
}

Rows Region::locate(const Box& box, Range rows, const Pixels& tensor, int64_t* offsets) const {
  const auto& [zs, ys, xs] = box;
  if (pixels_ == 1) {
    return {tensor.data + rows.begin * tensor.sample_stride + (zs[0] + ys[0] + xs[0]) * tensor.channels,
            tensor.sample_stride};
  }
  int64_t sample = rows.begin / pixels_;
  size_t x = rows.begin % xs.size();
  size_t y = rows.begin / xs.size() % ys.size();
  size_t z = rows.begin % pixels_ / xs.size() / ys.size();
  for (int64_t row = 0; row < rows.end - rows.begin; ++row) {
    offsets[row] = sample * tensor.sample_stride + (zs[z] + ys[y] + xs[x]) * tensor.channels;
    if (++x < xs.size()) continue;
    x = 0;
    if (++y < ys.size()) continue;
    y = 0;
    if (++z < zs.size()) continue;
    z = 0;
    ++sample;
  }
  return {tensor.data, 0, offsets};
}

int64_t count_links(const Window& window) {
  int64_t links = 1;
  for (const WindowAxis& axis : window.axes) {
    int64_t along_axis = 0;
    for (int64_t tap = 0; tap < axis.kernel; ++tap) along_axis += readers(axis, tap);
    links *= along_axis;
  }
  return links;
}

std::vector<int64_t> live_taps(const Window& window) {
  const auto& [depth, height, width] = window.axes;
  std::vector<int64_t> taps;
  for (int64_t tap = 0; tap < window.taps(); ++tap) {
    const int64_t row = tap / width.kernel;
    if (readers(depth, row / height.kernel) > 0 && readers(height, row % height.kernel) > 0 &&
        readers(width, tap % width.kernel) > 0) {
      taps.push_back(tap);
    }
  }
  return taps;
}

}  // namespace traind::cpu
