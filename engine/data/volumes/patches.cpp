#include "engine/data/volumes/patches.h"

#include <algorithm>

#include "engine/data/augment.h"
#include "engine/data/volumes/prepared_case.h"

namespace traind {
namespace {

// How often brightness changes, and how often noise is added. These are MLPerf's.
constexpr double kIntensityProbability = 0.1;

Extent size_of_patch(const Transform& transform) { return {transform.depth, transform.height, transform.width}; }

Patch choose_patch(const PreparedCase& source, const Transform& transform, Random& random) {
  const std::optional<Extent> centre =
      random.uniform() < transform.foreground_probability ? source.foreground.pick(random) : std::nullopt;
  Patch patch{.size = size_of_patch(transform)};
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t extent = source.image.layout().extent[axis];
    const int64_t side = patch.size[axis];
    if (extent < side) {
      patch.start[axis] = centred_start(extent, side);
    } else if (centre) {
      patch.start[axis] = std::clamp<int64_t>((*centre)[axis] - side / 2, 0, extent - side);
    } else {
      patch.start[axis] = random.below(extent - side + 1);
    }
  }
  return patch;
}

Transform choose_augmentation(Transform transform, Random& random) {
  if (random.uniform() >= kIntensityProbability) transform.brightness = 0;
  transform.noise = random.uniform() < kIntensityProbability ? random.uniform(0, transform.noise) : 0;
  return transform;
}

class PatchReader final : public SampleReader {
 public:
  PatchReader(const VolumeSet& set, const Transform& transform) : set_(set), transform_(transform) {}

  std::optional<SkippedFile> read(int64_t index, Random& random, const Sample& sample) override {
    if (auto damage = set_.check(index)) return damage;
    const PreparedCase source = set_.open(index);
    const Patch patch = choose_patch(source, transform_, random);
    source.image.read(patch, sample.view<float>(fields::kImage), scratch_);
    source.read_labels(patch, sample.view<uint8_t>(fields::kMask), scratch_);
    augment_values(choose_augmentation(transform_, random), random, sample.view<float>(fields::kImage),
                   sample.view<uint8_t>(fields::kMask));
    return std::nullopt;
  }

 private:
  const VolumeSet& set_;
  const Transform transform_;
  std::vector<float> scratch_;
};

}  // namespace

std::unique_ptr<SampleReader> make_patch_reader(const VolumeSet& set, const Transform& transform) {
  return std::make_unique<PatchReader>(set, transform);
}

int64_t patch_reader_bytes(const Transform& transform) { return ArrayVolume::scratch_bytes(size_of_patch(transform)); }

}  // namespace traind
