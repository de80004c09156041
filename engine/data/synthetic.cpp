#include <numbers>

#include "engine/data/formats.h"

namespace traind {
namespace {

class SyntheticReader final : public SampleReader {
 public:
  SyntheticReader(int64_t classes, uint64_t seed) : classes_(classes), seed_(seed) {}

  std::optional<SkippedFile> read(int64_t index, Random& /*augmentation*/, std::span<std::byte> input,
                                  std::span<std::byte> target) override {
    constexpr float kToUnitVariance = std::numbers::sqrt3_v<float> / 32768;
    Random random({seed_, static_cast<uint64_t>(index)});
    store_label(random.below(classes_), target);
    const std::span<float> values = view_as<float>(input);
    uint64_t bits = 0;
    for (size_t i = 0; i < values.size(); ++i, bits >>= 16) {
      if (i % 4 == 0) bits = random.next();
      values[i] = static_cast<int16_t>(bits) * kToUnitVariance;
    }
    return std::nullopt;
  }

 private:
  int64_t classes_;
  uint64_t seed_;
};

class Synthetic final : public Dataset {
 public:
  Synthetic(int64_t samples, int64_t classes, uint64_t seed) : seed_(seed) {
    info_ = {.samples = samples, .input = {DType::kF32, {0, 0, 3}}, .outputs = classes};
  }

  std::unique_ptr<SampleReader> reader(const Transform& /*transform*/) const override {
    return std::make_unique<SyntheticReader>(info_.outputs, seed_);
  }
  int64_t reader_bytes(const Transform& /*transform*/, int /*readers*/) const override { return 0; }

 private:
  uint64_t seed_;
};

}  // namespace

std::shared_ptr<const Dataset> make_synthetic(int64_t samples, int64_t classes, uint64_t seed) {
  return std::make_shared<Synthetic>(samples, classes, seed);
}

}  // namespace traind
