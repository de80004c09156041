#include "worker/spec/data_defaults.h"

#include <algorithm>

#include "worker/spec/fine_tuning.h"
#include "worker/spec/photo_defaults.h"
#include "worker/spec/task.h"
#include "worker/spec/validation_list.h"
#include "worker/spec/volume_defaults.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

constexpr int kSyntheticSamples = 1024;

bool all_are(const google::protobuf::RepeatedField<double>& values, double one) {
  return std::ranges::count(values, one) == values.size();
}

// Synthetic data takes any such key with a warning, so that a job can be timed by changing its format alone.
void drop_keys_of_other_formats(v1::DataSpec& data, const std::string& prefix, const v1::JobSpec& job,
                                const Model& model, Warnings& warnings) {
  const std::string& format = job.data().format();
  const auto drop = [&](const char* name, bool harmless, std::string_view why) {
    drop_field(data, prefix, name, harmless || format == "synthetic", why, warnings);
  };
  const auto drop_augment = [&](const char* name, bool harmless, std::string_view why) {
    if (!data.has_augment()) return;
    drop_field(*data.mutable_augment(), prefix + "augment.", name, harmless || format == "synthetic", why, warnings);
  };
  const v1::AugmentSpec augment = data.augment();
  if (format == "npy" || format == "synthetic") {
    const std::string why = format + " data is used as it is";
    drop("mean", all_are(data.mean(), 0), why);
    drop("std", all_are(data.std(), 1), why);
  }
  if (format != "image_folder" && format != "idx") {
    constexpr std::string_view kWhy = "it is for photos and idx images";
    drop("interpolation", format == "npy" || data.interpolation() == "bilinear", kWhy);
    drop("crop_pct", data.crop_pct() == 1, kWhy);
    drop_augment("crop_scale", all_are(augment.crop_scale(), 1), kWhy);
    drop_augment("rand_augment", augment.rand_augment() == 0, kWhy);
  }
  if (model.segments) {
    constexpr std::string_view kWhy = "each voxel has a label of its own";
    drop_augment("erase", augment.erase() == 0, kWhy);
    drop_augment("mixup", augment.mixup() == 0, kWhy);
    drop_augment("cutmix", augment.cutmix() == 0, kWhy);
    drop_augment("mix_batches", augment.mix_batches() == 1, kWhy);
  }
}

void check_lists(v1::DataSpec& data, const std::string& prefix) {
  const auto& scale = data.augment().crop_scale();
  if (!scale.empty() && (scale.size() != 2 || scale[0] > scale[1])) {
    refuse("{}augment.crop_scale must be two numbers, the least and the most, such as [0.08, 1]", prefix);
  }
}

// For the job's `data` or a phase's.
void resolve_keys(v1::DataSpec& data, const std::string& prefix, const v1::JobSpec& job, const Model& model,
                  const Sources& sources, Warnings& warnings) {
  const std::string& format = job.data().format();
  if (data.has_format() && data.format() != format) {
    refuse("{}format is {:?}, and every phase must keep the job's, {:?}", prefix, data.format(), format);
  }
  if (format == "synthetic") {
    for (const char* name : {"train", "validation"}) {
      drop_field(data, prefix, name, false, "synthetic data reads no files", warnings);
    }
  } else {
    drop_field(data, prefix, "samples", false, "only synthetic data has a chosen size", warnings);
  }
  drop_keys_of_other_formats(data, prefix, job, model, warnings);
  check_lists(data, prefix);
  resolve_photo_keys(data, prefix, format, warnings);
  resolve_volume_keys(data, prefix, format, model, warnings);
  if (data.has_train()) data.set_train(absolute_path(sources.base, data.train()));
  if (data.has_validation()) {
    data.set_validation(absolute_path(sources.base, data.validation()));
    drop_field(data, prefix, "validation_list", false, prefix + "validation is given", warnings);
  }
  about(prefix + "validation_list", [&] { resolve_validation_list(data, sources); });
  if (data.has_validation() || !data.validation_list().empty()) {
    drop_field(data, prefix, "validation_fraction", data.validation_fraction() == 0,
               prefix + (data.has_validation() ? "validation is given" : "validation_list is given"), warnings);
  }
}

void check_format(const std::string& format, const Model& model) {
  const bool takes_volumes = model.spatial_axes == 3;
  if (format == "volumes" && !takes_volumes)
    refuse("data.format is \"volumes\", and {} takes images; use unet3d", model.name);
  if (format == "npy" || format == "synthetic") return;
  if (takes_volumes && model.segments && format != "volumes") {
    refuse("{} takes volumes, and data.format is {:?}; set it to \"volumes\"", model.name, format);
  }
  if (takes_volumes != model.segments) {
    refuse("{} labels {}, and data.format is {:?}; set it to \"npy\"", model.name,
           takes_volumes ? "whole volumes" : "each pixel", format);
  }
}

bool chooses_validation(const v1::DataSpec& data) {
  return data.has_validation() || data.has_validation_fraction() || !data.validation_list().empty();
}

void drop_split_keys(v1::DataSpec& data, const std::string& prefix, Warnings& warnings) {
  for (const char* name : {"split_seed", "split_by"})
    drop_field(data, prefix, name, true, "nothing is split off", warnings);
}

void add_usual_pixels(const v1::JobSpec& spec, const Model& model, const DatasetInfo& train, v1::DataSpec& usual) {
  const bool photos = spec.data().format() == "image_folder";
  usual.set_interpolation("bilinear");
  usual.set_crop_pct(photos ? 0.875 : 1);
  usual.mutable_augment()->set_rand_augment(0);
  if (!photos) {
    usual.add_mean(train.mean);
    usual.add_std(train.deviation > 0 ? train.deviation : 1);
    return;
  }
  const Normalisation normalisation = usual_normalisation(spec.model(), model);
  usual.mutable_mean()->Assign(normalisation.mean.begin(), normalisation.mean.end());
  usual.mutable_std()->Assign(normalisation.std.begin(), normalisation.std.end());
  usual.set_alpha("white");
  usual.set_crop_mode("center");
  // Fine-tuning is short, and a crop that misses the subject costs it more than it teaches.
  for (const double share : {fine_tunes(spec.model()) ? 0.7 : 0.08, 1.0})
    usual.mutable_augment()->add_crop_scale(share);
}

}  // namespace

std::string absolute_path(const fs::path& base, const std::string& given) {
  fs::path path = base / given;
  // After a link, `..` is the parent of where the link leads, so only the file system can remove it.
  if (std::find(path.begin(), path.end(), "..") != path.end()) {
    std::error_code unresolved;
    if (fs::path real = fs::weakly_canonical(path, unresolved); !unresolved) path = std::move(real);
  }
  path = path.lexically_normal();
  return (path.has_filename() ? path : path.parent_path()).string();
}

void resolve_sources(v1::JobSpec& spec, const Model& model, const Sources& sources, Warnings& warnings) {
  if (spec.model().has_weights() && spec.model().weights().find("://") == std::string::npos) {
    spec.mutable_model()->set_weights(absolute_path(sources.base, spec.model().weights()));
  }
  v1::DataSpec& data = *spec.mutable_data();
  if (!data.has_format()) data.set_format("image_folder");
  const std::string format = data.format();
  if (format != "synthetic" && !data.has_train()) refuse("data.train is required: it says where the training set is");
  check_format(format, model);
  resolve_keys(data, "data.", spec, model, sources, warnings);
  if (format == "synthetic" && !data.has_samples()) data.set_samples(kSyntheticSamples);
  if (!chooses_validation(data))
    data.set_validation_fraction(format == "image_folder" || format == "volumes" ? 0.1 : 0);
  if (!data.has_shuffle()) data.set_shuffle(true);

  bool splits = data.validation_fraction() > 0;
  bool mixes = data.augment().mixup() > 0 || data.augment().cutmix() > 0;
  for (int index = 0; index < spec.phases_size(); ++index) {
    if (!spec.phases(index).has_data()) continue;
    v1::DataSpec& own = *spec.mutable_phases(index)->mutable_data();
    const std::string prefix = fmt::format("phases[{}].data.", index);
    resolve_keys(own, prefix, spec, model, sources, warnings);
    const v1::DataSpec merged = merged_data(data, own);
    if (merged.validation_fraction() > 0) {
      splits = true;
    } else {
      drop_split_keys(own, prefix, warnings);
    }
    if (merged.augment().mixup() > 0 || merged.augment().cutmix() > 0) {
      mixes = true;
    } else if (own.augment().mix_batches() > 1) {
      refuse("{}augment.mix_batches needs mixup or cutmix; set one of them, or remove it", prefix);
    }
  }
  if (!mixes && data.augment().mix_batches() > 1) {
    refuse("data.augment.mix_batches needs mixup or cutmix; set one of them, or remove it");
  }
  if (splits) {
    data.set_split_seed(data.split_seed());
    if (!data.has_split_by()) data.set_split_by(format == "synthetic" ? "position" : "name");
  } else {
    drop_split_keys(data, "data.", warnings);
  }
}

v1::DataSpec inherited_data(const v1::JobSpec& spec, const internal::Preprocessing& trained) {
  v1::DataSpec data;
  const std::string& format = spec.data().format();
  if (format == "npy" || format == "synthetic") return data;
  // Weights for other channels are refused, by a message that says more than one about their mean could.
  if (spec.model().has_in_channels() && !trained.input_size().empty() &&
      trained.input_size(0) != spec.model().in_channels()) {
    return data;
  }
  *data.mutable_mean() = trained.mean();
  *data.mutable_std() = trained.std();
  if (format == "volumes") return merged_data(data, inherited_volume_keys(trained));
  if (!trained.interpolation().empty()) data.set_interpolation(trained.interpolation());
  if (trained.crop_pct() > 0) data.set_crop_pct(trained.crop_pct());
  return format == "image_folder" ? merged_data(data, inherited_photo_keys(trained)) : data;
}

v1::DataSpec usual_data(const v1::JobSpec& spec, const Model& model, const DatasetInfo& train) {
  const std::string& format = spec.data().format();
  const bool volumes = format == "volumes";
  v1::DataSpec usual;
  v1::AugmentSpec& augment = *usual.mutable_augment();
  augment.set_enabled(true);
  // Nothing in the data tells which classes are mirror images of each other, and a flip would mix those up.
  augment.set_flip(0);
  // MLPerf's.
  augment.set_brightness(volumes ? 0.3 : 0);
  augment.set_noise(volumes ? 0.1 : 0);
  if (volumes) usual.set_foreground_probability(0.4);
  if (!model.segments) {
    augment.set_erase(0);
    augment.set_mixup(0);
    augment.set_cutmix(0);
    augment.set_mix_batches(1);
  }
  if (format == "image_folder" || format == "idx") add_usual_pixels(spec, model, train, usual);
  return usual;
}

v1::DataSpec merged_data(const v1::DataSpec& job, const v1::DataSpec& phase) {
  v1::DataSpec merged = job;
  // MergeFrom would append to lists.
  if (!phase.mean().empty()) merged.clear_mean();
  if (!phase.std().empty()) merged.clear_std();
  if (!phase.spacing().empty()) merged.clear_spacing();
  if (!phase.pixel_range().empty()) merged.clear_pixel_range();
  if (!phase.clip().empty()) merged.clear_clip();
  if (!phase.label_values().empty()) merged.clear_label_values();
  if (!phase.augment().crop_scale().empty()) merged.mutable_augment()->clear_crop_scale();
  if (chooses_validation(phase)) {
    merged.clear_validation();
    merged.clear_validation_list();
    merged.clear_validation_fraction();
  }
  merged.MergeFrom(phase);
  return merged;
}

}  // namespace traind
