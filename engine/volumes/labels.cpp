#include "engine/volumes/labels.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/error.h"

namespace traind {
namespace {

constexpr int64_t kChunk = 16 << 10;
constexpr int64_t kSpotsPerClass = 1024;
// Labels that were scaled to fit an integer type come back a little off.
constexpr float kRoundingError = 0.05F;

struct Spot {
  int32_t label;
  std::array<int32_t, 3> position;
};

// Calls `visit` with the position in the file and the label of each foreground voxel.
template <typename Visit>
void for_each_foreground(VolumeFile& labels, const Visit& visit) {
  std::vector<float> buffer(kChunk);
  const int64_t voxels = voxels_in(labels.layout().extent);
  for (int64_t first = 0; first < voxels; first += kChunk) {
    const std::span chunk = std::span(buffer).first(std::min(kChunk, voxels - first));
    labels.read_next(chunk);
    if (std::ranges::all_of(chunk, [](float label) { return label == 0; })) continue;
    check_labels(chunk, labels.name());
    for (int64_t i = 0; i < std::ssize(chunk); ++i) {
      if (chunk[i] != 0) visit(first + i, static_cast<int>(chunk[i]));
    }
  }
}

Spot spot_at(const File& file, int64_t index) {
  Spot spot{};
  file.read_at(index * int64_t{sizeof(Spot)}, std::as_writable_bytes(std::span(&spot, 1)));
  return spot;
}

int64_t spots_in(const File& file) { return file.size() / int64_t{sizeof(Spot)}; }

}  // namespace

void check_labels(std::span<float> labels, const std::string& file) {
  for (float& label : labels) {
    if (label == 0) continue;
    const float whole = std::isnan(label) ? 0 : std::rint(label);
    if (whole < 0 || whole >= kMaxVoxelClasses) {
      refuse("{} has the label {:g}, out of the range 0 to {}", file, label, kMaxVoxelClasses - 1);
    }
    if (std::abs(label - whole) > kRoundingError) {
      refuse("{} has the label {:g}, which is no whole number; resample labels with nearest neighbours", file, label);
    }
    label = whole;
  }
}

LabelSet scan_labels(VolumeFile& labels) {
  LabelSet found;
  for_each_foreground(labels, [&](int64_t /*position*/, int label) { found[label] = true; });
  return found;
}

int largest_label(const LabelSet& labels) {
  int label = kMaxVoxelClasses - 1;
  while (label > 0 && !labels[label]) --label;
  return label;
}

void ForegroundIndex::write(VolumeFile& labels, File& to) {
  // Reservoir sampling, for each class.
  std::array<std::vector<int32_t>, kMaxVoxelClasses> kept;
  std::array<int64_t, kMaxVoxelClasses> seen{};
  Random random({0});
  for_each_foreground(labels, [&](int64_t position, int label) {
    if (++seen[label] <= kSpotsPerClass) {
      kept[label].push_back(position);
    } else if (const int64_t place = random.below(seen[label]); place < kSpotsPerClass) {
      kept[label][place] = position;
    }
  });
  const VolumeLayout& layout = labels.layout();
  const Extent stored = layout.stored();
  std::vector<Spot> spots(kSpotsPerClass);
  for (int label = 1; label < kMaxVoxelClasses; ++label) {
    if (kept[label].empty()) continue;
    for (int64_t i = 0; i < kSpotsPerClass; ++i) {
      const int64_t at = kept[label][i * kept[label].size() / kSpotsPerClass];
      spots[i].label = label;
      std::ranges::copy(layout.stored({at / stored[2] / stored[1], at / stored[2] % stored[1], at % stored[2]}),
                        spots[i].position.begin());
    }
    to.write(std::as_bytes(std::span(spots)));
  }
}

ForegroundIndex::ForegroundIndex(File file) : file_(std::move(file)) {}

int ForegroundIndex::largest_label() const {
  const int64_t spots = spots_in(file_);
  return spots == 0 ? 0 : spot_at(file_, spots - 1).label;
}

std::optional<Extent> ForegroundIndex::pick(Random& random) const {
  const int64_t spots = spots_in(file_);
  if (spots == 0) return std::nullopt;
  const auto [d, h, w] = spot_at(file_, random.below(spots)).position;
  return Extent{d, h, w};
}

int64_t label_scan_bytes(int64_t classes) {
  return kChunk * int64_t{sizeof(float)} +
         kSpotsPerClass * (int64_t{sizeof(Spot)} + classes * int64_t{sizeof(int32_t)});
}

}  // namespace traind
