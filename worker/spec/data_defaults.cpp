#include "worker/spec/data_defaults.h"

#include <algorithm>

#include "worker/weights.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

constexpr int kSyntheticSamples = 1024;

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

void drop_pixel_keys(v1::DataSpec& data, const std::string& prefix, const std::string& format, Warnings& warnings) {
  const bool noise = format == "synthetic";
  const std::string why = format + " data is used as it is";
  const auto all_are = [](const auto& values, double one) { return std::ranges::count(values, one) == values.size(); };
  drop_field(data, prefix, "mean", noise || all_are(data.mean(), 0), why, warnings);
  drop_field(data, prefix, "std", noise || all_are(data.std(), 1), why, warnings);
  drop_field(data, prefix, "interpolation", true, why, warnings);
  drop_field(data, prefix, "crop_pct", noise || data.crop_pct() == 1, why, warnings);
  if (!data.has_augment()) return;
  v1::AugmentSpec& augment = *data.mutable_augment();
  drop_field(augment, prefix + "augment.", "crop_scale", noise || all_are(augment.crop_scale(), 1), why, warnings);
  if (noise) drop_field(augment, prefix + "augment.", "flip", true, why, warnings);
}

// For the job's `data` or a phase's.
void resolve_keys(v1::DataSpec& data, const std::string& prefix, const std::string& format, const fs::path& base,
                  Warnings& warnings) {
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
  if (format == "synthetic" || format == "npy") drop_pixel_keys(data, prefix, format, warnings);
  if (data.has_train()) data.set_train(absolute_path(base, data.train()));
  if (data.has_validation()) {
    data.set_validation(absolute_path(base, data.validation()));
    drop_field(data, prefix, "validation_fraction", data.validation_fraction() == 0, prefix + "validation is given",
               warnings);
  }
  const auto& scale = data.augment().crop_scale();
  if (!scale.empty() && (scale.size() != 2 || scale[0] > scale[1])) {
    refuse("{}augment.crop_scale must be two numbers, the least and the most, such as [0.08, 1]", prefix);
  }
}

}  // namespace

void resolve_sources(v1::JobSpec& spec, const fs::path& base, Warnings& warnings) {
  if (spec.model().has_weights()) spec.mutable_model()->set_weights(absolute_path(base, spec.model().weights()));
  v1::DataSpec& data = *spec.mutable_data();
  if (!data.has_format()) data.set_format("image_folder");
  const std::string format = data.format();
  if (format != "synthetic" && !data.has_train()) refuse("data.train is required: it says where the training set is");
  resolve_keys(data, "data.", format, base, warnings);
  if (format == "synthetic" && !data.has_samples()) data.set_samples(kSyntheticSamples);
  if (!data.has_validation() && !data.has_validation_fraction()) {
    data.set_validation_fraction(format == "image_folder" ? 0.1 : 0);
  }
  if (!data.has_shuffle()) data.set_shuffle(true);

  bool splits = data.validation_fraction() > 0;
  for (int index = 0; index < spec.phases_size(); ++index) {
    if (!spec.phases(index).has_data()) continue;
    v1::DataSpec& own = *spec.mutable_phases(index)->mutable_data();
    const std::string prefix = fmt::format("phases[{}].data.", index);
    resolve_keys(own, prefix, format, base, warnings);
    if (merged_data(data, own).validation_fraction() > 0) {
      splits = true;
    } else {
      drop_field(own, prefix, "split_seed", true, "nothing is split off", warnings);
    }
  }
  if (splits) {
    data.set_split_seed(data.split_seed());
  } else {
    drop_field(data, "data.", "split_seed", true, "nothing is split off", warnings);
  }
}

void resolve_preprocessing(v1::JobSpec& spec, const DatasetInfo& train, const DataRoots& roots) {
  v1::DataSpec& data = *spec.mutable_data();
  if (data.format() == "synthetic") return;
  const bool photos = data.format() == "image_folder";
  v1::DataSpec usual;
  usual.mutable_augment()->set_enabled(true);
  usual.mutable_augment()->set_flip(photos ? 0.5 : 0);
  if (photos) {
    for (const double share : {0.08, 1.0}) usual.mutable_augment()->add_crop_scale(share);
    const bool grey = spec.model().in_channels() == 1;
    for (const double mean : grey ? std::vector{0.449} : std::vector{0.485, 0.456, 0.406}) usual.add_mean(mean);
    for (const double std : grey ? std::vector{0.226} : std::vector{0.229, 0.224, 0.225}) usual.add_std(std);
  } else if (data.format() == "idx") {
    usual.add_mean(train.mean);
    usual.add_std(train.deviation > 0 ? train.deviation : 1);
  }
  if (data.format() != "npy") {
    usual.set_interpolation("bilinear");
    usual.set_crop_pct(photos ? 0.875 : 1);
    // A resolved spec leaves nothing open, so a resumed job does not need the file any more.
    const bool open = data.mean().empty() || data.std().empty() || !data.has_interpolation() || !data.has_crop_pct();
    if (open && spec.model().has_weights()) usual = merged_data(usual, trained_preprocessing(spec.model(), roots));
  }
  data = merged_data(usual, data);
}

v1::DataSpec merged_data(const v1::DataSpec& job, const v1::DataSpec& phase) {
  v1::DataSpec merged = job;
  // MergeFrom would append to lists.
  if (!phase.mean().empty()) merged.clear_mean();
  if (!phase.std().empty()) merged.clear_std();
  if (!phase.augment().crop_scale().empty()) merged.mutable_augment()->clear_crop_scale();
  if (phase.has_validation()) merged.clear_validation_fraction();
  if (phase.has_validation_fraction()) merged.clear_validation();
  merged.MergeFrom(phase);
  return merged;
}

}  // namespace traind
