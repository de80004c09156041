#include "worker/config/photo_defaults.h"

#include <algorithm>
#include <array>

#include "engine/data/photo_survey.h"
#include "worker/artifacts/manifest.h"
#include "worker/config/data_defaults.h"

namespace traind {
namespace {

struct Background {
  std::string_view name;
  uint8_t shade;
};

// In the order of preference. Both dark and light ink show on the last.
constexpr auto kBackgrounds = std::to_array<Background>({{"white", 255}, {"black", 0}, {"gray", 128}});

// Width over height. For a JobSpec or a PhaseSpec.
template <typename Spec>
std::optional<double> aspect_of(const Spec& spec) {
  if (spec.shape_size() == 2) return static_cast<double>(spec.shape(1)) / spec.shape(0);
  return spec.has_size() ? std::optional(1.0) : std::nullopt;
}

// That of the last phase, which is what the trained model takes. Empty if neither the job nor its graph fixes it.
std::optional<double> fixed_aspect(const Recipe& recipe) {
  const v1::JobSpec& job = recipe.spec;
  if (const auto aspect = job.phases().empty() ? std::nullopt : aspect_of(*job.phases().rbegin())) return aspect;
  if (const auto aspect = aspect_of(job)) return aspect;
  const auto& fixed = recipe.model().fixed.extents;
  return fixed.size() == 2 ? std::optional(static_cast<double>(fixed[1]) / fixed[0]) : std::nullopt;
}

double input_aspect(const Recipe& recipe) {
  if (const auto aspect = fixed_aspect(recipe)) return *aspect;
  if (!recipe.weights || recipe.weights->preprocessing.input_size_size() != 3) return 1;
  const auto& trained = recipe.weights->preprocessing.input_size();
  return static_cast<double>(trained[2]) / trained[1];
}

// It cuts off little of the photos' values, and leaves them a quarter of the shades.
bool suits(PixelRange range, PixelRange measured) {
  const int32_t width = range[1] - range[0];
  return measured[0] >= range[0] - width / 8 && measured[1] <= range[1] + width / 8 &&
         measured[1] - measured[0] >= width / 4;
}

void fit_range(v1::DataSpec& data, const PhotoSet& photos, bool keeps_inherited) {
  const std::optional<PixelRange> inherited = decoding_of(data).range;
  if (inherited && keeps_inherited) return;
  const std::optional<PixelRange> measured = measure_range(photos);
  if (!measured || (inherited && suits(*inherited, *measured))) return;
  data.mutable_pixel_range()->Assign(measured->begin(), measured->end());
}

void fit_alpha(v1::DataSpec& data, const PhotoSet& photos, bool keeps_inherited) {
  if (data.has_alpha() && keeps_inherited) return;
  if (data.alpha() == "drop") data.clear_alpha();  // These photos may have their content there.
  const Decoding inherited = decoding_of(data);
  std::vector<uint8_t> shades{inherited.background.value_or(UINT8_MAX)};
  for (const Background& background : kBackgrounds) shades.push_back(background.shade);
  const uint8_t chosen = about("data.train", [&] { return choose_background(photos, inherited.range, shades); });
  data.set_alpha(std::string(std::ranges::find(kBackgrounds, chosen, &Background::shade)->name));
}

void fit_crop(v1::DataSpec& data, const v1::DataSpec& given, bool is_far, bool keeps_inherited) {
  const bool was_squashed = !given.has_crop_mode() && data.crop_mode() == "squash";
  if (!given.has_crop_mode() && is_far && !(data.has_crop_mode() && keeps_inherited)) data.set_crop_mode("squash");
  if (data.crop_mode() != "squash" || (was_squashed && !is_far)) return;
  // The model sees all of each photo.
  if (!given.has_crop_pct() && !was_squashed) data.set_crop_pct(1);
  if (given.augment().crop_scale().empty()) data.mutable_augment()->mutable_crop_scale()->Resize(2, 1);
}

// A crop could leave out what is counted or tagged.
void show_whole_photos(v1::DataSpec& data, const v1::DataSpec& given, bool keeps_inherited) {
  if (!given.has_crop_mode() && !(keeps_inherited && data.has_crop_mode())) data.set_crop_mode("squash");
  if (!given.has_crop_pct() && !(keeps_inherited && data.has_crop_pct())) data.set_crop_pct(1);
  if (given.augment().crop_scale().empty()) data.mutable_augment()->mutable_crop_scale()->Resize(2, 1);
}

}  // namespace

bool keeps_weights_as_trained(const v1::JobSpec& job) {
  return job.has_resume_from() || (job.has_max_steps() && job.max_steps() == 0);
}

void check_photo_keys(const v1::DataSpec& data, const std::string& prefix) {
  if (const auto& range = data.pixel_range(); !range.empty() && (range.size() != 2 || range[0] >= range[1])) {
    refuse("{}pixel_range must be two numbers, those of black and of white, such as [0, 4095]", prefix);
  }
}

v1::DataSpec inherited_photo_keys(const internal::Preprocessing& trained) {
  v1::DataSpec data;
  if (!trained.alpha().empty()) data.set_alpha(trained.alpha());
  if (!trained.crop_mode().empty()) data.set_crop_mode(trained.crop_mode());
  *data.mutable_pixel_range() = trained.pixel_range();
  check_photo_keys(data, "the weights' ");
  return data;
}

void keep_photo_keys(v1::JobSpec& job, const Locations& locations) {
  const std::string& parent = job.has_resume_from() ? locations.folders.resume_from() : locations.folders.weights();
  if (!format_of(job).decodes() || parent.empty() || !keeps_weights_as_trained(job)) return;
  // The manifest also knows what a checkpoint from before these keys implied.
  const v1::DataSpec trained = inherited_photo_keys(read_manifest(parent).preprocessing());
  v1::DataSpec& data = *job.mutable_data();
  if (!data.has_alpha() && trained.has_alpha()) data.set_alpha(trained.alpha());
  if (data.pixel_range().empty()) *data.mutable_pixel_range() = trained.pixel_range();
  if (!data.has_crop_mode() && trained.crop_mode().starts_with("center")) data.set_crop_mode(trained.crop_mode());
}

void fit_to_photos(Recipe& recipe, const TaskDef& task, const v1::DataSpec& given, const PhotoSet& photos,
                   bool is_submission) {
  const v1::JobSpec& job = recipe.spec;
  v1::DataSpec& data = *recipe.spec.mutable_data();
  const bool keeps_inherited = keeps_weights_as_trained(job);
  // A resolved spec has no range if it had no such photos, and always has `alpha`.
  if (given.pixel_range().empty() && (is_submission || !given.has_alpha())) fit_range(data, photos, keeps_inherited);
  if (!given.has_alpha()) fit_alpha(data, photos, keeps_inherited);
  if (task.has_boxes()) return;
  if (task.may_crop) return fit_crop(data, given, is_far_from(photos, input_aspect(recipe)), keeps_inherited);
  show_whole_photos(data, given, keeps_inherited && recipe.weights && recipe.weights->task == task.name);
}

void fit_to_pixels(Recipe& recipe, const DatasetInfo& images) {
  v1::DataSpec& data = *recipe.spec.mutable_data();
  const std::optional<double> aspect = fixed_aspect(recipe);
  if (data.has_crop_mode() || !aspect ||
      !is_far_from(images.schema.image().shape[1], images.schema.image().shape[0], *aspect))
    return;
  data.set_crop_mode("squash");
}

Decoding decoding_of(const v1::DataSpec& data) {
  Decoding decoding;
  if (data.alpha() == "drop") decoding.background.reset();
  for (const Background& background : kBackgrounds) {
    if (background.name == data.alpha()) decoding.background = background.shade;
  }
  if (data.pixel_range_size() == 2) decoding.range = {data.pixel_range(0), data.pixel_range(1)};
  return decoding;
}

}  // namespace traind
