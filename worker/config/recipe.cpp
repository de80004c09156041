#include "worker/config/recipe.h"

#include <algorithm>
#include <set>

#include "base/text.h"
#include "base/utf8.h"
#include "proto/field_rules.h"
#include "worker/config/catalog.h"
#include "worker/config/data_defaults.h"
#include "worker/config/defaults.h"
#include "worker/config/detector_design.h"
#include "worker/config/job_model.h"
#include "worker/config/label_fields.h"
#include "worker/config/lora_defaults.h"
#include "worker/config/loss_defaults.h"
#include "worker/config/lost_samples.h"
#include "worker/config/mask_defaults.h"
#include "worker/config/named_inputs.h"
#include "worker/config/network_defaults.h"
#include "worker/config/phases.h"
#include "worker/config/photo_defaults.h"
#include "worker/config/step_config.h"
#include "worker/config/table_keys.h"
#include "worker/config/task_defaults.h"
#include "worker/config/unet_design.h"
#include "worker/config/volume_defaults.h"

namespace traind {
namespace {

// The weights may say which backbone a model has, and whether a U-Net takes images or volumes. So they are opened
// first.
void open_with_weights(Recipe& recipe, const Locations& locations) {
  v1::JobSpec& job = recipe.spec;
  if (!recipe.weights) recipe.weights = starting_weights(job, locations);
  if (recipe.weights && locations.own_checkpoint.empty()) {
    inherit_network(*job.mutable_model(), *recipe.weights);
    about("the weights' network", [&] { check_fields(job); });
  }
  Model model = *open_model(job, locations, recipe.warnings);
  resolve_backbone(*job.mutable_model(), model, recipe.weights.get());
  recipe.architecture = std::make_shared<Model>(std::move(model));
}

// Any weights score 1 on a single class.
void check_several_classes(const v1::JobSpec& job, const DatasetInfo& train) {
  const bool trains = !job.has_max_steps() || job.max_steps() > 0;
  if (!trains || train.outputs > 1 || !train.schema.has(fields::kLabel) || !job.data().has_train()) return;
  const bool may_have_table = format_of(job).decodes() && train.table.target_columns.empty() && !train.is_sharded;
  refuse("data.train: {} has only one class{}, so there is nothing to learn{}", job.data().train(),
         train.classes.empty() ? "" : fmt::format(", {:?}", train.classes.front()),
         may_have_table ? "; if the labels are in a table, name that file instead" : "");
}

// A module that returns its features before its logits would have the features trained as classes.
void check_first_output(const Model& model, const DatasetInfo& train, const GraphFacts& graph) {
  const auto fitting = graph.other_outputs.find(train.outputs);
  if (model.fixed.classes <= train.outputs || fitting == graph.other_outputs.end()) return;
  refuse(
      "data.train has {} classes or targets, and so has the output {:?} of {}, but its first output, which is the one "
      "that is trained, has {}; export a model that gives only the output to train",
      train.outputs, fitting->second, model.name, model.fixed.classes);
}

// Scans the job's training set, and fills in the parts of `model`, `loss` and `data` that follow from it.
void resolve_data(Recipe& recipe, Catalog& catalog, const WeightsFile* inherited, const Locations& locations,
                  const GraphFacts& graph) {
  v1::JobSpec& job = recipe.spec;
  if (inherited) catalog.prefer_labels(label_map_of(inherited->preprocessing));
  if (inherited) keep_photo_keys(job, locations);
  v1::DataSpec& data = *job.mutable_data();
  const v1::DataSpec given = data;
  const FormatDef& format = format_of(job);
  const auto inherit = [&] {
    if (inherited) data = merged_data(inherited_data(job, format, inherited->preprocessing), given);
  };
  if (format.resamples()) inherit();  // Their preprocessing decides their extents, and so their scan.
  check_standardisation(data);
  // No other set is opened yet, as each is read in the way that this one settles.
  const auto set = about("data.train", [&] { return catalog.open(data, data.train()); });
  const DatasetInfo& train = set->info();
  if (!task_of(job, recipe.model()).has_own_loss()) {
    if (locations.is_submission) check_several_classes(job, train);
    check_first_output(recipe.model(), train, graph);
  }
  check_kind_of_samples(recipe.model(), train);
  const TaskDef& task = resolve_task(job, recipe.model(), train);
  resolve_model(job, with_classes(job, recipe.model(), task, train), task, train, inherited);
  resolve_loss(job, task, recipe.warnings);
  if (task.has_exclusive_classes && job.model().num_classes() == 1) {
    recipe.warnings.emplace_back("the data has only one class, so there is nothing to learn");
  }
  if (catalog.volumes().empty()) {
    inherit();
  } else if (!catalog.volumes().front()->is_preprocessed()) {
    drop_volume_preprocessing(data = given, recipe.warnings);
  }
  if (const auto* photos = dynamic_cast<const PhotoSet*>(set.get())) {
    fit_to_photos(recipe, task, given, *photos, locations.is_submission);
  }
  if (format.preparation == Preparation::kResize && locations.is_submission) fit_to_pixels(recipe, train);
  data = merged_data(usual_data(job, format, recipe.model(), train), data);
  if (!catalog.volumes().empty() && !format.has_image_cases())
    data.set_orientation(catalog.volumes().front()->orientation());
  record_label_values(job, train);
  record_table_keys(data, train, locations.is_submission);
  resolve_class_weights(job, task, catalog);
  resolve_target_scale(recipe, task, catalog, locations);
}

bool trains_head(const Recipe& recipe) {
  const auto moves = [](const Phase& phase) {
    return phase.schedule.lr > 0 || phase.schedule.final_lr > 0 || phase.schedule.warmup_lr > 0;
  };
  return recipe.total_steps > 0 && std::ranges::any_of(recipe.phases, moves) &&
         !freezing_of(recipe.spec.model()).covers(recipe.model().head + ".weight");
}

// A number that is the name of a class gets underscores before it.
void fill_with_numerals(std::vector<std::string>& names, int64_t count) {
  if (std::ssize(names) >= count) return;
  const std::set<std::string> taken(names.begin(), names.end());
  while (std::ssize(names) < count) {
    std::string name = std::to_string(names.size());
    while (taken.contains(name)) name.insert(0, "_");
    names.push_back(std::move(name));
  }
}

void name_classes(Recipe& recipe, const std::vector<std::string>& found) {
  const int64_t outputs = recipe.spec.model().num_classes();
  for (const std::string& name : found) recipe.classes.push_back(valid_utf8(name));
  recipe.output_names = recipe.classes;
  // A pretrained head that stays as it is still means its own classes, whatever few the data has.
  const WeightsFile* weights = recipe.weights.get();
  const bool keeps_head = weights != nullptr &&
                          (weights->reader.tensors().empty() ? std::ssize(weights->classes)
                                                             : weights->outputs(recipe.model().head)) == outputs &&
                          std::ssize(found) < outputs && !trains_head(recipe);
  if (keeps_head) {
    recipe.output_names = std::ssize(weights->classes) == outputs ? weights->classes : std::vector<std::string>();
  }
  if (found.empty() && recipe.task().has_values()) return;
  fill_with_numerals(recipe.output_names, outputs);
  if (found.empty()) {
    fill_with_numerals(recipe.classes, outputs);
    return;
  }
  if (!keeps_head || std::ranges::equal(recipe.classes, std::span(recipe.output_names).first(found.size()))) return;
  for (Phase& phase : recipe.phases) phase.validation.reset();
  recipe.warnings.push_back(fmt::format(
      "the head of {} is not trained, so it keeps its {} classes; the data's {} are others, so nothing is validated",
      weights->name, outputs, found.size()));
}

void use_cache(Recipe& recipe, const DataCache& cache) {
  for (Phase& phase : recipe.phases) {
    phase.train.options.cache = cache;
    if (phase.validation) phase.validation->options.cache = cache;
  }
}

// Preparing a case again for each of its patches would take far longer than training on it.
void warn_of_volumes_over_limit(Recipe& recipe, const DataCache& cache) {
  int64_t bytes = 0;
  for (const auto& volumes : recipe.volumes) bytes += volumes->cache_bytes();
  if (cache.root.empty() || bytes <= cache.limit_bytes) return;
  recipe.warnings.push_back(
      fmt::format("the preprocessed cases take up to {}, and --cache-limit is {}; the cache exceeds it while the job "
                  "runs, and each resume preprocesses the rest again",
                  format_bytes(bytes), format_bytes(cache.limit_bytes)));
}

void add_findings(Recipe& recipe, const Catalog& catalog) {
  recipe.dataset_bytes = catalog.bytes() + output_list_bytes(recipe.spec);
  recipe.scan_bytes = catalog.scan_bytes();
  if (format_of(recipe.spec).reads_files()) recipe.sets = catalog.sets();
  recipe.volumes = catalog.volumes();
  int64_t files = 0;
  for (const UsedSet& set : catalog.sets()) files += count_files(*set.dataset);
  recipe.skipped = SkippedFiles(files);
  for (const UsedSet& set : catalog.sets()) {
    for (const SkippedFile& file : set.dataset->info().skipped) recipe.skipped.add(file);
    std::ranges::copy(set.dataset->info().warnings, std::back_inserter(recipe.warnings));
  }
  std::ranges::copy(catalog.warnings(), std::back_inserter(recipe.warnings));
  if (recipe.skipped.count() > 0) recipe.warnings.push_back(recipe.skipped.summary() + ". They will be skipped");
}

// All that follows from the shapes and batches.
Recipe complete(Recipe recipe, Catalog& catalog, const Locations& locations, int cores) {
  v1::JobSpec& job = recipe.spec;
  add_phases(recipe, catalog, cores);
  if (locations.caches_photos) use_cache(recipe, locations.cache());
  name_classes(recipe, catalog.classes());
  const auto validates = [](const Phase& phase) { return phase.validation.has_value(); };
  const auto validated = std::ranges::find_if(recipe.phases, validates);
  resolve_validation(job, recipe.model(), validated == recipe.phases.end() ? nullptr : &validated->validation_step,
                     recipe.warnings);
  if (locations.is_submission) warn_of_divided_batch(recipe.phases.front(), recipe.warnings);
  if (locations.is_submission) check_metric_can_vary(job, recipe.task());
  recipe.optimizer = optimizer_options(job.optimizer());
  add_findings(recipe, catalog);
  if (locations.is_submission) warn_of_volumes_over_limit(recipe, locations.cache());
  if (locations.is_submission) recipe.skipped.check_limit(ErrorCode::kInvalidArgument);
  // A job that has a checkpoint is first told how its data differs from that.
  if (locations.own_checkpoint.empty()) check_lost_samples(recipe, ErrorCode::kInvalidArgument);
  return recipe;
}

}  // namespace

int64_t Recipe::steps_in(double epochs) const {
  double steps = 0;
  for (const Phase& phase : phases) {
    steps +=
        std::clamp<double>(epochs - phase.train.options.first_epoch, 0, phase.epochs) * phase.train.batches_per_epoch();
  }
  return static_cast<int64_t>(steps + 1e-6);  // 0.29 epochs of 100 steps are 28.999999999999996.
}

double Recipe::epochs_in(int64_t steps) const {
  double epochs = 0;
  for (const Phase& phase : phases) {
    epochs += std::clamp<double>(steps - phase.first_step, 0, phase.steps) / phase.train.batches_per_epoch();
  }
  return epochs;
}

Recipe resolve(v1::JobSpec spec, const Locations& locations, int cores, const std::optional<gpu::DeviceInfo>& gpu,
               const std::optional<Resources>& resources) {
  Recipe recipe{.spec = std::move(spec)};
  v1::JobSpec& job = recipe.spec;
  check_fields(job);
  resolve_weights_path(job, locations);
  if (!job.model().has_name() && !job.model().has_onnx()) recipe.weights = starting_weights(job, locations);
  if (recipe.weights) inherit_name(*job.mutable_model(), *recipe.weights);
  GraphFacts graph;
  recipe.architecture = open_model(job, locations, recipe.warnings, &graph);
  if (recipe.model().features.backbone) open_with_weights(recipe, locations);
  const std::optional<v1::JobSpec> given = recipe.model().detects && resources ? std::optional(job) : std::nullopt;
  const Model& model = recipe.model();
  std::optional<UnetDesigner> designer;
  if (model.features.is_unet && resources) designer.emplace(recipe, *resources);
  resolve_sources(job, model, locations, recipe.warnings);
  resolve_run(job, model);
  resolve_lora(job, locations);
  resolve_precision(job, gpu, recipe.warnings);
  if (!recipe.weights) recipe.weights = starting_weights(job, locations);
  resolve_optimizer(job, model, job.has_resume_from() ? nullptr : recipe.weights.get(), recipe.warnings);
  if (!recipe.weights && job.has_max_steps() && job.max_steps() == 0) recipe.weights = graph.exported;

  // What a job's spec leaves open once it has a checkpoint is meant to be so.
  const WeightsFile* inherited = locations.own_checkpoint.empty() ? recipe.weights.get() : nullptr;
  if (inherited && are_backbone_weights(job.model(), *inherited)) {
    check_architecture(*std::exchange(inherited, nullptr), job.model().backbone(), "model.backbone");
  }
  if (inherited) {
    inherit_model(job, model, *inherited);
    inherit_label_values(job, model, *inherited);
  }
  if (designer) designer->study_data(inherited, locations, cores);
  Catalog catalog(job, model, locations, cores);
  resolve_data(recipe, catalog, inherited, locations, graph);
  check_fields(job);  // Some defaults came from the user's files.
  if (inherited && inherited->warning && job.data().has_interpolation()) recipe.warnings.push_back(*inherited->warning);

  const auto finish = [&](Recipe so_far) {
    if (locations.is_submission && job.model().has_lora()) {
      fit_lora_to_model(so_far, complete(so_far, catalog, locations, cores), catalog.classes(), !gpu);
    }
    return complete(std::move(so_far), catalog, locations, cores);
  };
  if (designer) designer->choose_network(catalog, finish);
  if (given && resources) design_detector(recipe, *given, catalog.open(job.data()), *resources);
  return finish(recipe);  // The catalog still reads its spec.
}

}  // namespace traind
