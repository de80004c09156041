#include "worker/config/phases.h"

#include <algorithm>
#include <limits>

#include "proto/field_rules.h"
#include "worker/artifacts/manifest.h"
#include "worker/config/data_defaults.h"
#include "worker/config/defaults.h"
#include "worker/config/extents.h"
#include "worker/config/label_fields.h"
#include "worker/config/named_inputs.h"
#include "worker/config/network_defaults.h"
#include "worker/config/step_config.h"
#include "worker/config/volume_defaults.h"

namespace traind {
namespace {

constexpr int64_t kMaxSteps = std::numeric_limits<int32_t>::max();

// For a JobSpec or a PhaseSpec.
template <typename Spec>
void set_extents(Spec& spec, const std::vector<int64_t>& extents) {
  if (std::ranges::min(extents) == std::ranges::max(extents)) {
    spec.set_size(extents[0]);
  } else {
    for (const int64_t extent : extents) spec.add_shape(extent);
  }
}

// Those that a graph has fixed, else the data's, else those that the weights were trained at, else the model's.
std::vector<int64_t> own_extents(const Recipe& recipe, const Catalog::Sets& sets) {
  const Shape& stored = sets.train.dataset().info().schema.image().shape;
  const std::vector<int64_t>& fixed = recipe.model().fixed.extents;
  if (!fixed.empty() && !format_of(recipe.spec).holds_inputs()) return fixed;
  if (stored[0] > 0) return {stored.begin(), stored.end() - 1};
  if (recipe.weights && recipe.weights->preprocessing.input_size_size() == stored.rank()) {
    const auto& trained = recipe.weights->preprocessing.input_size();
    return {trained.begin() + 1, trained.end()};
  }
  return std::vector(stored.rank() - 1, recipe.model().default_size);
}

void resolve_shapes(Recipe& recipe, Catalog& catalog) {
  v1::JobSpec& job = recipe.spec;
  for (int index = 0; index < job.phases_size(); ++index) {
    v1::PhaseSpec& phase = *job.mutable_phases(index);
    about(fmt::format("phases[{}]", index), [&] {
      const v1::DataSpec data = merged_data(job.data(), phase.data());
      check_standardisation(data);
      const Catalog::Sets sets = catalog.open(data);
      if (!catalog.volumes().empty() && !catalog.volumes().front()->is_preprocessed() && phase.has_data()) {
        drop_volume_preprocessing(*phase.mutable_data(), recipe.warnings);
      }
      if (has_extents(phase)) return;
      if (job.has_size()) phase.set_size(job.size());
      *phase.mutable_shape() = job.shape();
      if (!has_extents(phase)) set_extents(phase, own_extents(recipe, sets));
    });
  }
  if (!has_extents(job)) set_extents(job, own_extents(recipe, catalog.open(job.data())));
  check_fields(job);
}

// A ViT that has one size keeps position embeddings for that size. One that changes its size, between phases or from
// the job that it resumes, keeps the grid of its weights, or else that of its last phase.
void resolve_position_grid(Recipe& recipe) {
  v1::JobSpec& job = recipe.spec;
  const int64_t patch = recipe.model().features.patch;
  if (patch == 0 || !job.model().position_grid().empty()) return;
  std::vector<Shape> grids;
  for (int index = 0; index < std::max(job.phases_size(), 1); ++index) {
    const Shape extents = PhaseSettings(job, recipe.model(), index).extents;
    if (extents[0] % patch != 0 || extents[1] % patch != 0) return;  // The model refuses it.
    grids.push_back({extents[0] / patch, extents[1] / patch});
  }
  const Shape kept =
      (recipe.weights ? stored_position_grid(*recipe.weights, patch) : std::nullopt).value_or(grids.back());
  if (job.has_resume_from()) grids.push_back(kept);
  if (std::ranges::count(grids, grids.front()) == std::ssize(grids)) return;
  job.mutable_model()->mutable_position_grid()->Assign(kept.begin(), kept.end());
}

bool trains_nothing(const v1::JobSpec& job) { return job.has_max_steps() && job.max_steps() == 0; }

// Nothing is known of how arrays were made. What the weights say holds only while no array has been trained on.
internal::Preprocessing preprocessing_of(const Recipe& recipe, const PhaseSettings& phase, const Dataset& train) {
  internal::Preprocessing preprocessing;
  if (!train.info().schema.has_image()) return preprocessing;
  const auto* volumes = dynamic_cast<const VolumeSet*>(&train);
  if (volumes ? volumes->is_preprocessed() : phase.data.has_interpolation()) {
    *preprocessing.mutable_mean() = phase.data.mean();
    *preprocessing.mutable_std() = phase.data.std();
    preprocessing.set_orientation(phase.data.orientation());
    *preprocessing.mutable_spacing() = phase.data.spacing();
    *preprocessing.mutable_clip() = phase.data.clip();
    *preprocessing.mutable_normalization() = phase.data.normalization();
    preprocessing.set_interpolation(volumes ? "trilinear" : phase.data.interpolation());
    preprocessing.set_crop_pct(phase.data.crop_pct());
    record_photo_keys(phase.data, preprocessing);
    if (const auto& ids = train.info().category_ids; std::ssize(ids) == phase.job.model().num_classes()) {
      preprocessing.mutable_category_ids()->Assign(ids.begin(), ids.end());
    }
  } else if (recipe.weights && (!phase.format.reads_files() || trains_nothing(phase.job))) {
    preprocessing = recipe.weights->preprocessing;
    preprocessing.clear_input_size();
    if (!phase.task.may_crop && recipe.weights->task != phase.task.name) {
      preprocessing.set_crop_mode("squash");
      preprocessing.set_crop_pct(1);
    }
  }
  if (preprocessing.label_values_size() != phase.job.model().num_classes() || !phase.data.label_values().empty()) {
    *preprocessing.mutable_label_values() = phase.data.label_values();
  }
  if (volumes != nullptr || !preprocessing.label_values().empty()) record_labels(phase.data, preprocessing);
  preprocessing.add_input_size(phase.job.model().in_channels());
  for (const int64_t extent : phase.extents) preprocessing.add_input_size(extent);
  return preprocessing;
}

// Until a job with max_seconds has timed itself, it is as long as it may be.
void set_length(const v1::JobSpec& job, Phase& phase) {
  const int64_t per_epoch = phase.train.batches_per_epoch();
  phase.steps = phase.epochs * per_epoch;
  if (phase.epochs > 0) return;
  phase.steps = job.has_steps() ? job.steps() : kMaxSteps;
  phase.epochs = (phase.steps + per_epoch - 1) / per_epoch;
}

Phase make_phase(const Recipe& recipe, const PhaseSettings& settings, Catalog& catalog, int cores) {
  const v1::DataSpec& data = settings.data;
  const Catalog::Sets sets = catalog.open(data);
  const std::string name = data.has_train() ? data.train() : fmt::format("the {} set", settings.format.name);
  Phase phase{.train = training_feed(settings, sets.train, name, cores),
              .preprocessing = preprocessing_of(recipe, settings, sets.train.dataset()),
              .epochs = settings.epochs};
  phase.train_step = step_config(settings, phase.train);
  phase.train_step.ranks = settings.ranks;
  if (sets.validation) {
    phase.validation = validation_feed(settings, *sets.validation, data.validation(), cores);
    phase.validation->options.ranks = settings.ranks;
    phase.validation_step = step_config(settings, *phase.validation);
  }
  if (phase.train.batches_per_epoch() == 0) {
    const int64_t held_out = sets.train.dataset().info().samples - sets.train.size();
    refuse("{} has {} training samples{}, fewer than one batch of {}; lower batch, or {}", name, sets.train.size(),
           held_out > 0 ? fmt::format(" once {} are held out for validation", held_out) : "", settings.batch,
           settings.format.resamples() ? "raise data.patches_per_case" : "add samples");
  }
  set_length(settings.job, phase);
  const int channels = settings.job.model().in_channels();
  for (const auto& [key, count] : {std::pair("mean", data.mean_size()), std::pair("std", data.std_size())}) {
    if (count > 1 && count != channels) {
      refuse("data.{} has {} values, and needs 1, or one for each of {} channels", key, count, channels);
    }
  }
  return phase;
}

void add_schedules(Recipe& recipe) {
  const int64_t steps = recipe.phases.back().end_step();
  const bool is_untimed = awaits_timing(recipe.spec);
  if (!has_phase_rates(recipe.spec) && !is_untimed)
    resolve_warmup(recipe.spec, recipe.epochs_in(steps), recipe.warnings);
  const v1::JobSpec& job = recipe.spec;
  const std::string& name = job.schedule().name();
  const Schedule shared{
      .curve = name == "cosine" ? Curve::kCosine : (name == "linear" ? Curve::kLinear : Curve::kConstant),
      .lr = job.optimizer().lr(),
      .final_lr = job.schedule().min_lr(),
      .warmup_lr = job.schedule().warmup_lr(),
      .steps = steps,
      // The steps that are only timed stay at the start of a warm-up, where they cannot diverge.
      .warmup_steps = is_untimed ? steps / 2 : recipe.steps_in(job.schedule().warmup_epochs())};
  for (int index = 0; index < std::ssize(recipe.phases); ++index) {
    Phase& phase = recipe.phases[index];
    phase.schedule = !has_phase_rates(job) ? shared
                                           : Schedule{.curve = Curve::kLinear,
                                                      .lr = job.phases(index).lr(),
                                                      .final_lr = job.phases(index).lr_end(),
                                                      .first_step = phase.first_step,
                                                      .steps = phase.steps};
    const Schedule& rates = phase.schedule;
    phase.train_step.freezing.statistics = rates.lr == 0 && rates.final_lr == 0 && rates.warmup_lr == 0;
  }
}

}  // namespace

void add_phases(Recipe& recipe, Catalog& catalog, int cores) {
  if (takes_image(recipe.spec, recipe.model())) resolve_shapes(recipe, catalog);
  resolve_position_grid(recipe);
  const v1::JobSpec& job = recipe.spec;
  int64_t step = 0;
  int64_t epoch = 0;
  for (int index = 0; index < std::max(job.phases_size(), 1); ++index) {
    const auto make = [&] { return make_phase(recipe, PhaseSettings(job, recipe.model(), index), catalog, cores); };
    Phase& phase =
        recipe.phases.emplace_back(job.phases().empty() ? make() : about(fmt::format("phases[{}]", index), make));
    phase.first_step = step;
    phase.train.options.first_epoch = epoch;
    step += phase.steps;
    epoch += phase.epochs;
    if (step > kMaxSteps) refuse("the job has over {} steps, which is the limit; lower epochs", kMaxSteps);
  }
  recipe.total_steps = job.has_max_steps() ? std::min<int64_t>(job.max_steps(), step) : step;
  add_schedules(recipe);
}

}  // namespace traind
