#include "engine/data/volumes/patches.h"

#include <algorithm>

#include "engine/data/augment.h"
#include "engine/data/volumes/patch_filters.h"
#include "engine/data/volumes/prepared_case.h"
#include "engine/data/volumes/warp_sampler.h"

namespace traind {
namespace {

// How often brightness changes, and how often noise is added. These are MLPerf's.
constexpr double kIntensityProbability = 0.1;
// The starts of warped patches span at least this share of their side, even if the case is no larger than they are.
constexpr double kLeastTranslation = 0.2;

// An image's patch as the volume of H x 1 x W that it is cut from.
Transform as_volume(Transform transform) {
  const Extent size = transform.patch_extent();
  transform.depth = size[0];
  transform.height = size[1];
  return transform;
}

int64_t scratch_bytes(const Extent& size) {
  return std::max(ArrayVolume::scratch_bytes(size), PatchFilters::scratch_bytes(size));
}

Patch choose_patch(const PreparedCase& source, const Transform& transform, Random& random) {
  const std::optional<Extent> centre =
      random.uniform() < transform.foreground_probability ? source.foreground.pick(random) : std::nullopt;
  Patch patch{.size = transform.patch_extent()};
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t extent = source.image.layout().extent[axis];
    const int64_t side = patch.size[axis];
    if (extent < side) {
      patch.start[axis] = may_warp(transform.patch) ? -random.below(side - extent + 1) : centred_start(extent, side);
    } else if (centre) {
      patch.start[axis] = std::clamp<int64_t>((*centre)[axis] - side / 2, 0, extent - side);
    } else {
      patch.start[axis] = random.below(extent - side + 1);
    }
  }
  return patch;
}

Extent translated_start(const Patch& patch, const Extent& volume, const FreeAxes& is_free, Random& random) {
  Extent start = patch.start;
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t side = patch.size[axis];
    const int64_t most = std::lround((kLeastTranslation * side - std::abs(volume[axis] - side)) / 2);
    if (is_free[axis] && most > 0) start[axis] += random.below(2 * most + 1) - most;
  }
  return start;
}

Transform choose_augmentation(Transform transform, Random& random) {
  if (random.uniform() >= kIntensityProbability) transform.brightness = 0;
  transform.noise = random.uniform() < kIntensityProbability ? random.uniform(0, transform.noise) : 0;
  return transform;
}

class PatchReader final : public SampleReader {
 public:
  PatchReader(const VolumeSet& set, const Transform& transform) : set_(set), transform_(as_volume(transform)) {
    scratch_.reserve(scratch_bytes(transform.patch_extent()) / sizeof(float));
    if (may_warp(transform.patch)) sampler_.emplace(transform.patch_extent(), transform.channels);
  }

  std::optional<SkippedFile> read(int64_t index, Random& random, const Sample& sample) override {
    if (auto damage = set_.check(index)) return damage;
    const PreparedCase source = set_.open(index);
    const std::span image = sample.view<float>(fields::kImage);
    const std::span labels = sample.view<uint8_t>(fields::kMask);
    const Extent& extent = source.image.layout().extent;
    const Spacing spacing = set_.options().preprocessing.spacing.value_or(set_.stored_grid(index)->spacing);

    const Patch patch = choose_patch(source, transform_, random);
    const FreeAxes is_free = free_axes(patch.size, extent, spacing);
    if (const std::optional<Warp> warp = choose_warp(transform_.patch, patch.size, is_free, spacing, random)) {
      sampler_->read(source, translated_start(patch, extent, is_free, random), *warp, image, labels, scratch_);
    } else {
      source.image.read(patch, image, scratch_);
      source.read_labels(patch, labels, scratch_);
    }
    PatchFilters(image, patch.size, is_free, scratch_).augment(transform_.patch, random);
    augment_values(choose_augmentation(transform_, random), random, image, labels);
    return std::nullopt;
  }

 private:
  const VolumeSet& set_;
  const Transform transform_;
  std::vector<float> scratch_;
  std::optional<WarpSampler> sampler_;
};

}  // namespace

std::unique_ptr<SampleReader> make_patch_reader(const VolumeSet& set, const Transform& transform) {
  return std::make_unique<PatchReader>(set, transform);
}

int64_t patch_reader_bytes(const Transform& transform) {
  const Extent size = transform.patch_extent();
  return scratch_bytes(size) + (may_warp(transform.patch) ? WarpSampler::bytes(size, transform.channels) : 0);
}

}  // namespace traind
