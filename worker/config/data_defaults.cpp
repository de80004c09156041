#include "worker/config/data_defaults.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "base/bucket_uri.h"
#include "base/upload_uri.h"
#include "base/utf8.h"
#include "worker/config/fine_tuning.h"
#include "worker/config/mask_defaults.h"
#include "worker/config/named_inputs.h"
#include "worker/config/photo_defaults.h"
#include "worker/config/step_config.h"
#include "worker/config/table_keys.h"
#include "worker/config/task_defaults.h"
#include "worker/config/validation_list.h"
#include "worker/config/volume_defaults.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

constexpr int kGeneratedSamples = 1024;

bool all_are(const google::protobuf::RepeatedField<double>& values, double one) {
  return std::ranges::count(values, one) == values.size();
}

// Whether a key is set to what would happen without it.
bool changes_nothing(const v1::DataSpec& data, std::string_view key) {
  const std::map<std::string_view, bool> is_neutral{
      {"mean", all_are(data.mean(), 0)},
      {"std", all_are(data.std(), 1)},
      {"interpolation", data.interpolation() == "bilinear"},
      {"crop_pct", data.crop_pct() == 1},
      {"foreground_probability", data.foreground_probability() == 0},
      {"patches_per_case", data.patches_per_case() == 1},
      {"augment.rotate", data.augment().rotate() == 0},
      {"augment.scale", all_are(data.augment().scale(), 1)},
      {"augment.elastic", data.augment().elastic() == 0},
      {"augment.contrast", data.augment().contrast() == 0},
      {"augment.gamma", data.augment().gamma() == 0},
      {"augment.blur", data.augment().blur() == 0},
      {"augment.low_resolution", data.augment().low_resolution() == 0},
      {"augment.mosaic", data.augment().mosaic() == 0},
      {"augment.saturation", data.augment().saturation() == 0},
      {"augment.hue", data.augment().hue() == 0},
      {"augment.crop_scale", all_are(data.augment().crop_scale(), 1)},
      {"augment.rand_augment", data.augment().rand_augment() == 0},
      {"augment.erase", data.augment().erase() == 0},
      {"augment.mixup", data.augment().mixup() == 0},
      {"augment.cutmix", data.augment().cutmix() == 0},
      {"augment.mix_batches", data.augment().mix_batches() == 1},
  };
  return is_neutral.contains(key) && is_neutral.at(key);
}

// Generated data takes any key with a warning, so that a job can be timed by changing its format alone.
void drop_key(v1::DataSpec& data, const std::string& prefix, const FormatDef& format, std::string_view key,
              std::string_view why, Warnings& warnings) {
  constexpr std::string_view kAugment = "augment.";
  const bool is_harmless =
      changes_nothing(data, key) || !format.reads_files() || (key == "interpolation" && format.holds_inputs());
  if (!key.starts_with(kAugment)) return drop_field(data, prefix, std::string(key), is_harmless, why, warnings);
  if (!data.has_augment()) return;
  drop_field(*data.mutable_augment(), prefix + "augment.", std::string(key.substr(kAugment.size())), is_harmless, why,
             warnings);
}

void drop_keys_of_other_formats(v1::DataSpec& data, const std::string& prefix, const FormatDef& format,
                                Warnings& warnings) {
  std::map<std::string_view, std::vector<std::string_view>> readers;
  for (const FormatDef* other : all_formats()) {
    if (other->only_feeds_by_name) continue;  // A table has its keys too.
    for (const std::string_view key : other->all_keys()) readers[key].push_back(other->name);
  }
  for (const std::string_view key : format.all_keys()) readers.erase(key);
  for (const auto& [key, names] : readers) {
    const std::string why = fmt::format("it is for {} data, and not for {}", fmt::join(names, " or "), format.name);
    drop_key(data, prefix, format, key, why, warnings);
  }
}

void check_lists(v1::DataSpec& data, const std::string& prefix) {
  const auto check_range = [&](const char* key, const auto& range, const char* example) {
    if (range.empty() || (range.size() == 2 && range[0] <= range[1])) return;
    refuse("{}augment.{} must be two numbers, the least and the most, such as {}", prefix, key, example);
  };
  check_range("crop_scale", data.augment().crop_scale(), "[0.08, 1]");
  check_range("scale", data.augment().scale(), "[0.7, 1.4]");
  const auto& crop = data.augment().crop_size();
  if (crop.size() > 2 || std::ranges::any_of(crop, [](int32_t side) { return side % kTrunkStride != 0; })) {
    refuse("{}augment.crop_size must be a side, or a height and a width, in multiples of {}", prefix, kTrunkStride);
  }
}

// For the job's `data` or a phase's.
void resolve_keys(v1::DataSpec& data, const std::string& prefix, const v1::JobSpec& job, const Model& model,
                  const Locations& locations, Warnings& warnings) {
  const FormatDef& format = format_of(job);
  if (data.has_format() && data.format() != format.name) {
    refuse("{}format is {:?}, and every phase must keep the job's, {:?}", prefix, data.format(), format.name);
  }
  if (!format.reads_files()) {
    for (const char* name : {"train", "validation"}) {
      drop_field(data, prefix, name, false, fmt::format("{} data reads no files", format.name), warnings);
    }
  }
  drop_keys_of_other_formats(data, prefix, format, warnings);
  if (model.segments || model.detects) {
    const char* why = model.detects ? "it could hide a box's object" : "each voxel has a label of its own";
    for (const char* key : {"augment.erase", "augment.mixup", "augment.cutmix", "augment.mix_batches"}) {
      drop_key(data, prefix, format, key, why, warnings);
    }
  }
  if (!model.segments) drop_field(data, prefix, "label_values", false, model.name + " makes no masks", warnings);
  check_lists(data, prefix);
  // Naming the axes asks for flips, which are otherwise off.
  if (!data.augment().flip_axes().empty() && !data.augment().has_flip() && !job.data().augment().has_flip()) {
    data.mutable_augment()->set_flip(0.5);
  }
  check_photo_keys(data, prefix);
  resolve_volume_keys(data, prefix, format.has_image_cases(), warnings);
  resolve_label_values(data, prefix, format, warnings);
  resolve_table_keys(data, prefix, locations, warnings);
  if (data.has_train()) data.set_train(absolute_path(locations.base, data.train()));
  if (data.has_validation()) {
    data.set_validation(absolute_path(locations.base, data.validation()));
    drop_field(data, prefix, "validation_list", false, prefix + "validation is given", warnings);
  }
  about(prefix + "validation_list", [&] { resolve_validation_list(data, locations); });
  if (data.has_validation() || !data.validation_list().empty()) {
    const std::string why = prefix + (data.has_validation() ? "validation is given" : "validation_list is given");
    drop_field(data, prefix, "validation_fraction", data.validation_fraction() == 0, why, warnings);
    drop_field(data, prefix, "folds", false, why, warnings);
  }
  if (data.has_folds()) {
    drop_field(data, prefix, "validation_fraction", data.validation_fraction() == 0, prefix + "folds is given",
               warnings);
    data.set_fold(data.fold());
  }
}

// For the job's `data`, or that with a phase's laid over it.
void check_split(const v1::DataSpec& data, const std::string& prefix) {
  if (data.has_fold() && !data.has_folds()) refuse("{0}fold needs {0}folds, the number of parts", prefix);
  if (data.has_folds() && data.fold() >= data.folds()) {
    refuse("{}fold is {}, and the {} folds are numbered from 0 to {}", prefix, data.fold(), data.folds(),
           data.folds() - 1);
  }
  if (data.split_by() == "position" && draws_split(data) && (data.has_folds() || data.has_group_column())) {
    refuse(R"({}split_by is "position", which cannot be used with data.{}; remove it)", prefix,
           data.has_folds() ? "folds" : "group_column");
  }
}

// Refuses a format that could hold no data for the model, before any of it is read.
void check_format(const FormatDef& format, const Model& model) {
  const std::vector<const TaskDef*> tasks = possible_tasks(model);
  const auto fits = [&](const FormatDef& one) {
    const auto gives_target = [&](const TaskDef* task) { return std::ranges::count(one.targets, task->target) > 0; };
    return !one.only_feeds_by_name && (one.spatial_axes == 0 || one.spatial_axes == model.spatial_axes) &&
           std::ranges::any_of(tasks, gives_target);
  };
  if (fits(format)) return;
  std::vector<std::string_view> others;
  for (const FormatDef* other : all_formats()) {
    if (other->reads_files() && fits(*other)) others.push_back(other->name);
  }
  refuse("{} takes {} with {}, and data.format is {:?}; use another model, or data in the format {:?}", model.name,
         model.spatial_axes == 3 ? "volumes" : "images", describe_target(tasks.front()->target), format.name,
         fmt::join(others, " or "));
}

bool chooses_validation(const v1::DataSpec& data) {
  return data.has_validation() || data.has_validation_fraction() || !data.validation_list().empty() || data.has_folds();
}

// A folder of shards may hold several splits. The job then validates on that for validation, unless it says otherwise.
void use_own_validation(v1::DataSpec& data, const FormatDef& format, const Locations& locations) {
  if (format.own_validation == nullptr || !locations.is_submission) return;
  if (chooses_validation(data) && data.validation() != data.train()) return;
  const std::string path = about("data.train", [&] { return format.own_validation(locations.roots, data.train()); });
  if (!path.empty() && valid_utf8(path) == path) data.set_validation(path);
}

void drop_split_keys(v1::DataSpec& data, const std::string& prefix, Warnings& warnings) {
  for (const char* name : {"split_seed", "split_by"})
    drop_field(data, prefix, name, true, "nothing is split off", warnings);
}

void add_usual_photos(const v1::JobSpec& spec, const Model& model, v1::DataSpec& usual) {
  const Normalisation normalisation = usual_normalisation(spec.model(), model);
  usual.mutable_mean()->Assign(normalisation.mean.begin(), normalisation.mean.end());
  usual.mutable_std()->Assign(normalisation.std.begin(), normalisation.std.end());
  usual.set_alpha("white");
}

void add_usual_crops(const v1::JobSpec& spec, bool photos, const DatasetInfo& train, v1::DataSpec& usual) {
  usual.set_crop_pct(photos ? 0.875 : 1);
  usual.mutable_augment()->set_rand_augment(0);
  if (!photos) {
    usual.add_mean(train.mean);
    usual.add_std(train.deviation > 0 ? train.deviation : 1);
    return;
  }
  usual.set_crop_mode("center");
  // Fine-tuning is short, and a crop that misses the subject costs it more than it teaches.
  for (const double share : {fine_tunes(spec.model()) ? 0.7 : 0.08, 1.0})
    usual.mutable_augment()->add_crop_scale(share);
}

void add_usual_letterboxing(bool has_colours, const DatasetInfo& train, v1::DataSpec& usual) {
  usual.set_foreground_probability(0.8);
  v1::AugmentSpec& augment = *usual.mutable_augment();
  for (const double scale : {0.7, 1.4}) augment.add_scale(scale);
  augment.set_mosaic(0.5);
  augment.set_brightness(0.2);
  augment.set_contrast(0.2);
  augment.set_saturation(has_colours ? 0.3 : 0);
  // Classes may differ by their colour alone, or be each other's mirror images. A single class cannot.
  augment.set_hue(has_colours && train.outputs == 1 ? 0.02 : 0);
  augment.set_flip(train.outputs == 1 ? 0.5 : 0);
}

}  // namespace

std::string absolute_path(const fs::path& base, const std::string& given) {
  if (given.starts_with(kUploadScheme)) return given.ends_with('/') ? given.substr(0, given.size() - 1) : given;
  fs::path path = joined_path(base, given);
  if (is_bucket_uri(path.native())) return BucketUri::parse_plain(path.native()).text();
  // After a link, `..` is the parent of where the link leads, so only the file system can remove it.
  if (std::find(path.begin(), path.end(), "..") != path.end()) {
    std::error_code unresolved;
    if (fs::path real = fs::weakly_canonical(path, unresolved); !unresolved) path = std::move(real);
  }
  path = path.lexically_normal();
  return (path.has_filename() ? path : path.parent_path()).string();
}

void resolve_weights_path(v1::JobSpec& spec, const Locations& locations) {
  const std::string& weights = spec.model().weights();
  if (spec.model().has_weights() && !weights.starts_with("hf://") && !weights.starts_with("job://")) {
    spec.mutable_model()->set_weights(absolute_path(locations.base, weights));
  }
}

const FormatDef& resolve_format(v1::JobSpec& spec, const Locations& locations) {
  v1::DataSpec& data = *spec.mutable_data();
  if (!data.has_train() && (!data.has_format() || format_of(spec).reads_files())) {
    refuse("data.train is required: it says where the training set is");
  }
  if (!data.has_format()) {
    const std::string path = absolute_path(locations.base, data.train());
    data.set_format(std::string(about("data.train", [&] { return recognise_format(locations.roots, path).name; })));
  }
  return format_of(spec);
}

void resolve_sources(v1::JobSpec& spec, const Model& model, const Locations& locations, Warnings& warnings) {
  // Another format that recognises the path would be of no use, and this one can say what it misses there.
  if (const FormatDef* only = only_format_with(requested_target(spec, model));
      only != nullptr && !spec.data().has_format()) {
    spec.mutable_data()->set_format(std::string(only->name));
  }
  if (model.signature) resolve_named_sources(spec, model, locations, warnings);
  const FormatDef& format = resolve_format(spec, locations);
  v1::DataSpec& data = *spec.mutable_data();
  if (!model.signature) {
    check_format(format, model);
    drop_field(data, "data.", "input_columns", false, model.name + " has no inputs that are fed by name", warnings);
  }
  resolve_keys(data, "data.", spec, model, locations, warnings);
  use_own_validation(data, format, locations);
  if (!format.reads_files() && !data.has_samples()) data.set_samples(kGeneratedSamples);
  // Only the scan can tell whether the data brings a split of its own.
  const bool scan_decides = !chooses_validation(data) && format.may_hold_split;
  if (!chooses_validation(data)) data.set_validation_fraction(format.validation_fraction);
  if (!data.has_shuffle()) data.set_shuffle(true);

  check_split(data, "data.");
  bool splits = draws_split(data);
  bool has_folds = data.has_folds();
  bool mixes = data.augment().mixup() > 0 || data.augment().cutmix() > 0;
  for (int index = 0; index < spec.phases_size(); ++index) {
    if (!spec.phases(index).has_data()) continue;
    v1::DataSpec& own = *spec.mutable_phases(index)->mutable_data();
    const std::string prefix = fmt::format("phases[{}].data.", index);
    resolve_keys(own, prefix, spec, model, locations, warnings);
    const v1::DataSpec merged = merged_data(data, own);
    check_split(merged, prefix);
    has_folds = has_folds || merged.has_folds();
    if (draws_split(merged)) {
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
    if (!data.has_split_by() && !scan_decides)
      data.set_split_by(format.reads_files() || has_folds ? "name" : "position");
  } else {
    drop_split_keys(data, "data.", warnings);
  }
}

v1::DataSpec inherited_data(const v1::JobSpec& spec, const FormatDef& format, const internal::Preprocessing& trained) {
  v1::DataSpec data;
  if (format.preparation == Preparation::kNone) return data;
  // Weights for other channels are refused, by a message that says more than one about their mean could.
  if (spec.model().has_in_channels() && !trained.input_size().empty() &&
      trained.input_size(0) != spec.model().in_channels()) {
    return data;
  }
  if (format.resamples()) return inherited_volume_keys(trained, spec.data());
  *data.mutable_mean() = trained.mean();
  *data.mutable_std() = trained.std();
  if (!trained.interpolation().empty()) data.set_interpolation(trained.interpolation());
  if (trained.crop_pct() > 0) data.set_crop_pct(trained.crop_pct());
  return format.decodes() ? merged_data(data, inherited_photo_keys(trained)) : data;
}

v1::DataSpec usual_data(const v1::JobSpec& spec, const FormatDef& format, const Model& model,
                        const DatasetInfo& train) {
  const bool volumes = format.resamples();
  v1::DataSpec usual;
  v1::AugmentSpec& augment = *usual.mutable_augment();
  augment.set_enabled(true);
  // Nothing in the data tells which classes are mirror images of each other, and a flip would mix those up.
  augment.set_flip(0);
  // MLPerf's.
  augment.set_brightness(volumes ? 0.3 : 0);
  augment.set_noise(volumes ? 0.1 : 0);
  if (volumes) usual.set_foreground_probability(0.4);
  if (!train.schema.has(fields::kMask) && !train.schema.has(fields::kBoxes)) {
    augment.set_erase(0);
    augment.set_mixup(0);
    augment.set_cutmix(0);
    augment.set_mix_batches(1);
  }
  if (!format.resizes()) return usual;
  usual.set_interpolation("bilinear");
  if (format.decodes()) add_usual_photos(spec, model, usual);
  if (format.letterboxes()) {
    add_usual_letterboxing(spec.model().in_channels() == 3, train, usual);
  } else {
    add_usual_crops(spec, format.decodes(), train, usual);
  }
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
  if (!phase.normalization().empty()) merged.clear_normalization();
  if (!phase.label_values().empty()) merged.clear_label_values();
  if (!phase.augment().crop_scale().empty()) merged.mutable_augment()->clear_crop_scale();
  if (!phase.augment().flip_axes().empty()) merged.mutable_augment()->clear_flip_axes();
  if (!phase.augment().crop_size().empty()) merged.mutable_augment()->clear_crop_size();
  if (!phase.augment().scale().empty()) merged.mutable_augment()->clear_scale();
  if (chooses_validation(phase)) {
    merged.clear_validation();
    merged.clear_validation_list();
    merged.clear_validation_fraction();
    merged.clear_folds();
    merged.clear_fold();
  }
  merged.MergeFrom(phase);
  return merged;
}

}  // namespace traind
