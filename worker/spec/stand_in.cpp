#include "worker/spec/stand_in.h"

#include "worker/spec/task.h"

namespace traind {
namespace {

void fill_with_noise(DType dtype, int64_t levels, Random& random, std::span<std::byte> bytes) {
  if (dtype == DType::kF32) {
    for (float& value : view_as<float>(bytes)) value = random.uniform(-1, 1);
  } else if (dtype == DType::kU8) {
    for (uint8_t& value : view_as<uint8_t>(bytes)) value = random.below(levels);
  } else {
    store_label(random.below(levels), bytes);
  }
}

class StandIn final : public Dataset {
 public:
  explicit StandIn(DatasetInfo info) { info_ = std::move(info); }

  std::unique_ptr<SampleReader> reader(const Transform& /*transform*/) const override {
    return std::make_unique<Reader>(info_);
  }
  int64_t reader_bytes(const Transform& /*transform*/, int /*readers*/) const override { return 0; }

 private:
  class Reader final : public SampleReader {
   public:
    explicit Reader(const DatasetInfo& info) : info_(info) {}

    std::optional<SkippedFile> read(int64_t /*index*/, Random& random, std::span<std::byte> input,
                                    std::span<std::byte> target) override {
      fill_with_noise(info_.input.dtype, 256, random, input);
      fill_with_noise(info_.target.dtype, info_.outputs, random, target);
      return std::nullopt;
    }

   private:
    const DatasetInfo& info_;
  };
};

}  // namespace

std::shared_ptr<const Dataset> make_stand_in(const v1::JobSpec& job, const Model& model) {
  const bool pixels = job.data().format() == "image_folder" || job.data().format() == "idx";
  DatasetInfo info{.samples = job.batch(),
                   .input = {pixels ? DType::kU8 : DType::kF32, Shape::filled(model.spatial_axes, 0)},
                   .outputs = job.model().num_classes()};
  for (const v1::PhaseSpec& phase : job.phases()) info.samples = std::max<int64_t>(info.samples, phase.batch());
  info.input.shape.push_back(job.model().in_channels());
  if (model.segments) info.target = {DType::kU8, {}};
  if (job.loss().name() == "mse") info.target = {DType::kF32, {info.outputs}};
  return std::make_shared<StandIn>(std::move(info));
}

}  // namespace traind
