#include "engine/data/volumes/labels.h"

#include <algorithm>
#include <vector>

namespace traind {
namespace {

constexpr int64_t kChunk = 16 << 10;
constexpr int64_t kSpotsPerClass = 1024;

struct Spot {
  std::array<int32_t, 3> position;
};

// Calls `visit` with each run of voxels that is not all background, and its position in the file.
template <typename Visit>
void for_each_run(VolumeFile& labels, const Visit& visit) {
  std::vector<float> buffer(kChunk);
  const int64_t voxels = voxels_in(labels.layout().extent);
  for (int64_t first = 0; first < voxels; first += kChunk) {
    const std::span run = std::span(buffer).first(std::min(kChunk, voxels - first));
    labels.read_next(run);
    if (!std::ranges::all_of(run, [](float label) { return label == 0; })) visit(run, first);
  }
}

Spot spot_at(const File& file, int64_t index) {
  Spot spot{};
  file.read_at(index * int64_t{sizeof(Spot)}, std::as_writable_bytes(std::span(&spot, 1)));
  return spot;
}

int64_t spots_in(const File& file) { return file.size() / int64_t{sizeof(Spot)}; }

}  // namespace

LabelValues scan_labels(VolumeFile& labels) {
  FoundLabels found;
  for_each_run(labels, [&](std::span<float> run, int64_t /*first*/) { found.add(run, labels.name()); });
  return found.values();
}

void ForegroundIndex::write(VolumeFile& classes, int64_t count, File& to) {
  // Reservoir sampling, for each class.
  std::array<std::vector<int32_t>, kMaxVoxelClasses> kept;
  std::array<int64_t, kMaxVoxelClasses> seen{};
  Random random({0});
  const auto offer = [&](int label, int64_t position) {
    if (++seen[label] <= kSpotsPerClass) {
      kept[label].push_back(position);
    } else if (const int64_t place = random.below(seen[label]); place < kSpotsPerClass) {
      kept[label][place] = position;
    }
  };
  for_each_run(classes, [&](std::span<float> run, int64_t first) {
    for (int64_t i = 0; i < std::ssize(run); ++i) {
      if (run[i] != 0 && run[i] < count) offer(static_cast<int>(run[i]), first + i);
    }
  });
  const VolumeLayout& layout = classes.layout();
  const Extent stored = layout.stored();
  std::vector<Spot> spots(kSpotsPerClass);
  for (int label = 1; label < kMaxVoxelClasses; ++label) {
    if (kept[label].empty()) continue;
    for (int64_t i = 0; i < kSpotsPerClass; ++i) {
      const int64_t at = kept[label][i * kept[label].size() / kSpotsPerClass];
      std::ranges::copy(layout.stored({at / stored[2] / stored[1], at / stored[2] % stored[1], at % stored[2]}),
                        spots[i].position.begin());
    }
    to.write(std::as_bytes(std::span(spots)));
  }
}

int64_t ForegroundIndex::most_file_bytes(int64_t count) {
  return std::max<int64_t>(count - 1, 0) * kSpotsPerClass * int64_t{sizeof(Spot)};
}

ForegroundIndex::ForegroundIndex(File file) : file_(std::move(file)) {}

std::optional<Extent> ForegroundIndex::pick(Random& random) const {
  const int64_t spots = spots_in(file_);
  if (spots == 0) return std::nullopt;
  const auto [d, h, w] = spot_at(file_, random.below(spots)).position;
  return Extent{d, h, w};
}

int64_t label_scan_bytes(int64_t classes) {
  return kChunk * int64_t{sizeof(float)} + int64_t{sizeof(FoundLabels)} +
         kSpotsPerClass * (int64_t{sizeof(Spot)} + classes * int64_t{sizeof(int32_t)});
}

}  // namespace traind
