#include <numbers>

#include "base/error.h"
#include "engine/data/augment.h"
#include "engine/data/formats.h"

namespace traind {
namespace {

class SyntheticReader final : public SampleReader {
 public:
  SyntheticReader(const DatasetInfo& info, uint64_t seed, Transform transform)
      : info_(info), seed_(seed), transform_(std::move(transform)) {}

  std::optional<SkippedFile> read(int64_t index, Random& augmentation, std::span<std::byte> input,
                                  std::span<std::byte> target) override {
    constexpr float kToUnitVariance = std::numbers::sqrt3_v<float> / 32768;
    Random random({seed_, static_cast<uint64_t>(index)});
    std::span<uint8_t> labels;
    if (info_.labels_each_voxel()) {
      labels = view_as<uint8_t>(target);
      fill(labels, random, [classes = info_.outputs](uint16_t bits) { return bits * classes >> 16; });
    } else {
      store_label(random.below(info_.outputs), target);
    }
    fill(view_as<float>(input), random, [](int16_t bits) { return bits * kToUnitVariance; });
    augment_values(transform_, augmentation, view_as<float>(input), labels);
    return std::nullopt;
  }

 private:
  // Makes each value from 16 random bits.
  template <typename T, typename Make>
  static void fill(std::span<T> values, Random& random, Make make) {
    uint64_t bits = 0;
    for (size_t i = 0; i < values.size(); ++i, bits >>= 16) {
      if (i % 4 == 0) bits = random.next();
      values[i] = make(bits);
    }
  }

  const DatasetInfo& info_;
  uint64_t seed_;
  Transform transform_;
};

class Synthetic final : public Dataset {
 public:
  Synthetic(DatasetInfo info, uint64_t seed) : seed_(seed) { info_ = std::move(info); }

  std::unique_ptr<SampleReader> reader(const Transform& transform) const override {
    return std::make_unique<SyntheticReader>(info_, seed_, transform);
  }
  int64_t reader_bytes(const Transform& /*transform*/, int /*readers*/) const override { return 0; }

 private:
  uint64_t seed_;
};

}  // namespace

std::shared_ptr<const Dataset> make_synthetic(int64_t samples, int64_t classes, uint64_t seed, int spatial_axes,
                                              bool labels_each_voxel) {
  if (labels_each_voxel && classes > kMaxVoxelClasses) {
    refuse("voxels can have {} classes at most, not {}", kMaxVoxelClasses, classes);
  }
  DatasetInfo info{.samples = samples, .input = {DType::kF32, Shape::filled(spatial_axes, 0)}, .outputs = classes};
  info.input.shape.push_back(spatial_axes == 3 ? 1 : 3);
  if (labels_each_voxel) info.target = {DType::kU8, {}};
  return std::make_shared<Synthetic>(std::move(info), seed);
}

}  // namespace traind
