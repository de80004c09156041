#include "worker/config/feeds.h"

#include <fmt/format.h>

#include <algorithm>

#include "worker/config/data_defaults.h"
#include "worker/config/extents.h"
#include "worker/config/photo_defaults.h"
#include "worker/config/task_defaults.h"

namespace traind {
namespace {

// A loader thread costs a hand-off per step, so each must have enough of a batch to fill.
constexpr int64_t kElementsPerThread = 256 << 10;
constexpr int64_t kMaxLoaderThreads = 16;

void check_image(const PhaseSettings& phase, const DatasetInfo& data, const std::string& name) {
  const v1::ModelSpec& model = phase.job.model();
  const Shape& stored = data.schema.image().shape;
  const Shape wanted = plain_transform(phase).shape();
  if (phase.format.holds_inputs() && stored[0] > 0 && stored != wanted) {
    refuse(
        "{} has samples of {} channels and {}, where the job has in_channels {} and size {}; {} data is used as it is",
        name, stored.back(), fmt::join(stored.begin(), stored.end() - 1, " x "), model.in_channels(),
        fmt::join(phase.extents, " x "), phase.format.name);
  }
  if (phase.format.resamples() && stored.back() != model.in_channels()) {
    refuse("{} has volumes of {} channels, and model.in_channels is {}", name, stored.back(), model.in_channels());
  }
}

void check_fit(const PhaseSettings& phase, const DatasetInfo& data, const std::string& name) {
  const v1::ModelSpec& model = phase.job.model();
  if (data.schema.has_image()) check_image(phase, data, name);
  if (phase.task.has_own_loss()) return;
  if (!data.schema.has(phase.task.target)) {
    refuse("{} and data.train differ in their kind of targets: the job needs {}", name,
           describe_target(phase.task.target));
  }
  if (!phase.task.has_exclusive_classes && data.outputs != model.num_classes()) {
    refuse("{} has {} targets a sample, and model.num_classes is {}", name, data.outputs, model.num_classes());
  }
  if (data.outputs > model.num_classes()) {
    refuse("{} has the label {}, out of range for {} classes; correct the labels, or set model.num_classes to {}", name,
           data.outputs - 1, model.num_classes(), data.outputs);
  }
}

LoaderOptions plain_options(const PhaseSettings& phase, const Schema& sample, int64_t batch, int cores) {
  const Transform transform = plain_transform(phase);
  const int64_t each = sample.has_image() ? transform.elements() : sample.bytes() / size_of(DType::kF32);
  const int64_t elements = Shape{batch, each}.count();
  // A photo is costly to decode however small it is made.
  const int64_t useful = phase.format.decodes() ? batch : elements / kElementsPerThread;
  const int threads = std::clamp<int64_t>(useful, 1, std::min({int64_t{cores}, kMaxLoaderThreads, batch}));
  return {.transform = transform, .batch = batch, .training = false, .seed = phase.job.seed(), .threads = threads};
}

PatchAugmentation patch_augmentation(const v1::AugmentSpec& augment, bool is_volume) {
  PatchAugmentation patch{.rotate = augment.rotate(),
                          .elastic = augment.elastic(),
                          .contrast = augment.contrast(),
                          .gamma = augment.gamma(),
                          .blur = augment.blur(),
                          .low_resolution = augment.low_resolution()};
  if (!augment.scale().empty()) patch.scale = {augment.scale(0), augment.scale(1)};
  if (!augment.flip_axes().empty()) patch.flip_axes = {};
  for (const int axis : augment.flip_axes()) {
    if (!is_volume && axis > 1)
      refuse("augment.flip_axes has {}, and an image's axes are 0 (down) and 1 (across)", axis);
    patch.flip_axes[is_volume ? axis : 2 * axis] = true;
  }
  return patch;
}

void add_box_augmentation(const v1::AugmentSpec& augment, BoxTransform& boxes) {
  if (!augment.scale().empty()) boxes.scale = {augment.scale(0), augment.scale(1)};
  boxes.mosaic = augment.mosaic();
  boxes.contrast = augment.contrast();
  boxes.saturation = augment.saturation();
  boxes.hue = augment.hue();
}

void add_augmentation(const v1::AugmentSpec& augment, int64_t classes, LoaderOptions& options) {
  Transform& transform = options.transform;
  if (!augment.crop_scale().empty()) transform.crop_scale = {augment.crop_scale(0), augment.crop_scale(1)};
  if (transform.boxes) {
    add_box_augmentation(augment, *transform.boxes);
  } else {
    transform.patch = patch_augmentation(augment, transform.depth > 0);
  }
  transform.flip = augment.flip();
  transform.rand_augment = augment.rand_augment();
  transform.brightness = augment.brightness();
  transform.noise = augment.noise();
  transform.erase = augment.erase();
  options.mixing = {augment.mixup(), augment.cutmix(), std::max(augment.mix_batches(), 1), classes};
}

}  // namespace

PhaseSettings::PhaseSettings(const v1::JobSpec& job, const Model& model, int index)
    : job(job),
      model(model),
      task(task_of(job, model)),
      format(format_of(job)),
      data(job.data()),
      ranks(std::max(job.devices() * job.nodes(), 1)) {
  const auto take = [&](const auto& spec) {
    epochs = spec.epochs();
    batch = spec.batch();
    micro_batch = spec.micro_batch() > 0 ? std::min<int64_t>(spec.micro_batch(), batch / ranks) : batch / ranks;
    extents = extents_of(spec, model.spatial_axes);
  };
  if (job.phases().empty()) {
    take(job);
  } else {
    take(job.phases(index));
    data = merged_data(job.data(), job.phases(index).data());
  }
  training_extents = extents;
  if (const auto& crop = data.augment().crop_size(); !crop.empty() && data.augment().enabled()) {
    training_extents = {std::min<int64_t>(crop[0], extents[0]), std::min<int64_t>(*crop.rbegin(), extents[1])};
  }
  inference_batch = std::max<int64_t>(micro_batch * training_extents.count() / extents.count(), 1);
}

Transform plain_transform(const PhaseSettings& phase) {
  const v1::DataSpec& data = phase.data;
  const Shape& extents = phase.extents;
  if (extents.rank() == 0) return {};
  Transform transform{.height = extents[extents.rank() - 2],
                      .width = extents.back(),
                      .channels = phase.job.model().in_channels(),
                      .depth = extents.rank() == 3 ? extents[0] : 0};
  if (phase.task.has_boxes()) {
    const auto& strides = phase.job.model().pyramid();
    transform.boxes = {transform.height, transform.width, {strides.begin(), strides.end()}};
  }
  if (phase.format.resamples()) return transform;  // They are normalised whole, before they are cached.
  if (data.interpolation() == "bicubic") transform.interpolation = Interpolation::kBicubic;
  if (data.crop_mode() == "squash") transform.crop_mode = CropMode::kSquash;
  if (data.crop_mode() == "center_floor") transform.crop_mode = CropMode::kCenterFloor;
  transform.decoding = decoding_of(data);
  if (data.has_crop_pct()) transform.crop_pct = data.crop_pct();
  transform.mean.assign(data.mean().begin(), data.mean().end());
  transform.std.assign(data.std().begin(), data.std().end());
  return transform;
}

Windows sliding_windows(const PhaseSettings& phase) {
  const v1::ValidationSpec& validation = phase.job.validation();
  return {.patch = plain_transform(phase).patch_extent(),
          .batch = phase.inference_batch,
          .channels = phase.job.model().in_channels(),
          .classes = phase.job.model().num_classes(),
          .overlap = validation.has_overlap() ? validation.overlap() : kDefaultOverlap};
}

Feed training_feed(const PhaseSettings& phase, const Subset& samples, const std::string& name, int cores) {
  check_fit(phase, samples.dataset().info(), name);
  if (const int64_t rest = phase.batch % phase.ranks; rest > 0) {
    const int64_t below = phase.batch - rest;
    refuse("batch is {}, which {} devices cannot share equally; use {}{}", phase.batch, phase.ranks,
           below > 0 ? fmt::format("{} or ", below) : "", below + phase.ranks);
  }
  LoaderOptions options = plain_options(phase, samples.dataset().info().schema, phase.batch / phase.ranks, cores);
  if (options.transform.boxes) {
    options.transform.height = phase.training_extents[0];
    options.transform.width = phase.training_extents[1];
  }
  options.ranks = phase.ranks;
  options.training = true;
  options.shuffle = phase.data.shuffle();
  options.repeats = std::max(phase.data.patches_per_case(), 1);
  options.transform.foreground_probability = phase.data.foreground_probability();
  if (phase.data.augment().enabled()) add_augmentation(phase.data.augment(), phase.job.model().num_classes(), options);
  Loader::check(samples, options);
  return {samples, options};
}

Feed validation_feed(const PhaseSettings& phase, const Subset& samples, const std::string& name, int cores) {
  check_fit(phase, samples.dataset().info(), name);
  Feed feed{samples, plain_options(phase, samples.dataset().info().schema, phase.inference_batch, cores)};
  if (const int64_t fixed = phase.model.fixed.batch; phase.task.has_own_loss() && fixed > 0 && feed.short_batch() > 0) {
    refuse(
        "{} was exported for batches of {}, and the {} validation samples leave {} over, whose loss padding would "
        "change; "
        "export it with a dynamic batch, or validate on a multiple of {}",
        phase.model.name, fixed, samples.size(), feed.short_batch(), fixed);
  }
  if (phase.format.resamples()) feed.windows = sliding_windows(phase);
  return feed;
}

}  // namespace traind
