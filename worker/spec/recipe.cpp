#include "worker/spec/recipe.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/utf8.h"
#include "worker/spec/catalog.h"
#include "worker/spec/data_defaults.h"
#include "worker/spec/defaults.h"

namespace traind {
namespace {

constexpr int64_t kMaxSteps = std::numeric_limits<int32_t>::max();

// A loader thread costs a hand-off per step, so each must have enough of a batch to fill.
constexpr int64_t kElementsPerThread = 256 << 10;
constexpr int kMaxLoaderThreads = 16;

// These three are for a JobSpec or a PhaseSpec.
template <typename Spec>
bool has_extents(const Spec& spec) {
  return spec.has_size() || !spec.shape().empty();
}

template <typename Spec>
Shape extents_of(const Spec& spec) {
  return spec.has_size() ? Shape{spec.size(), spec.size()} : Shape{spec.shape(0), spec.shape(1)};
}

template <typename Spec>
void default_extents(Spec& spec, const Shape& extents) {
  if (has_extents(spec)) return;
  if (extents[0] == extents[1]) {
    spec.set_size(extents[0]);
  } else {
    for (const int64_t extent : extents) spec.add_shape(extent);
  }
}

Shape own_extents(const DatasetInfo& data, const Model& model) {
  const Shape& stored = data.input.shape;
  return stored[0] > 0 ? Shape{stored[0], stored[1]} : Shape{model.default_size, model.default_size};
}

DType precision_of(const v1::JobSpec& job) {
  if (job.precision() == "fp32") return DType::kF32;
  return job.precision() == "bf16" ? DType::kBF16 : DType::kF16;
}

std::string name_of(const v1::DataSpec& data) { return data.has_train() ? data.train() : "the synthetic set"; }

void check_fit(const Feed& feed, const std::string& name, const v1::JobSpec& spec) {
  const DatasetInfo& data = feed.samples.dataset().info();
  const Transform& wanted = feed.options.transform;
  if (spec.data().format() == "npy" && data.input.shape != Shape{wanted.height, wanted.width, wanted.channels}) {
    refuse(
        "{} has samples of {} channels and {} x {}, where the job has in_channels {} and size {} x {}; npy data is "
        "used as it is",
        name, data.input.shape[2], data.input.shape[0], data.input.shape[1], wanted.channels, wanted.height,
        wanted.width);
  }
  const int64_t outputs = spec.model().num_classes();
  if (is_float(data.target.dtype) != (spec.loss().name() == "mse")) {
    refuse("{} and data.train differ: one has integer labels, and the other float targets", name);
  }
  if (is_float(data.target.dtype) && data.outputs != outputs) {
    refuse("{} has {} targets a sample, and model.num_classes is {}", name, data.outputs, outputs);
  }
  if (data.outputs > outputs) {
    refuse("{} has the label {}, out of range for {} classes; correct the labels, or set model.num_classes to {}", name,
           data.outputs - 1, outputs, data.outputs);
  }
}

LoaderOptions validation_options(const v1::JobSpec& job, const v1::PhaseSpec& phase, const v1::DataSpec& data,
                                 int cores) {
  const Shape extents = extents_of(phase);
  const Transform transform{
      .height = extents[0],
      .width = extents[1],
      .channels = job.model().in_channels(),
      .interpolation = data.interpolation() == "bicubic" ? Interpolation::kBicubic : Interpolation::kBilinear,
      .crop_pct = data.has_crop_pct() ? data.crop_pct() : 1};
  const int64_t elements = Shape{phase.batch(), transform.elements()}.count();
  // A photo is costly to decode however small it is made.
  const int64_t useful = data.format() == "image_folder" ? phase.batch() : elements / kElementsPerThread;
  const int threads = std::clamp<int64_t>(useful, 1, std::min({cores, kMaxLoaderThreads, phase.batch()}));
  return {.transform = transform, .batch = phase.batch(), .training = false, .seed = job.seed(), .threads = threads};
}

LoaderOptions training_options(LoaderOptions options, const v1::DataSpec& data) {
  options.training = true;
  options.shuffle = data.shuffle();
  if (const v1::AugmentSpec& augment = data.augment(); augment.enabled()) {
    options.transform.flip = augment.flip();
    if (!augment.crop_scale().empty()) options.transform.crop_scale = {augment.crop_scale(0), augment.crop_scale(1)};
  }
  return options;
}

Phase make_phase(const v1::JobSpec& job, const v1::PhaseSpec& spec, const v1::DataSpec& data, const Catalog::Sets& sets,
                 int cores) {
  const LoaderOptions plain = validation_options(job, spec, data, cores);
  Phase phase{.train = {sets.train, training_options(plain, data)}, .epochs = spec.epochs()};
  check_fit(phase.train, name_of(data), job);
  if (sets.validation) {
    phase.validation = {*sets.validation, plain};
    check_fit(*phase.validation, data.validation(), job);
  }
  if (sets.train.size() < spec.batch()) {
    const int64_t held_out = sets.train.dataset().info().samples - sets.train.size();
    refuse("{} has {} training samples{}, fewer than one batch of {}; lower batch, or add samples", name_of(data),
           sets.train.size(), held_out > 0 ? fmt::format(" once {} are held out for validation", held_out) : "",
           spec.batch());
  }
  for (const auto& [name, count] : {std::pair("mean", data.mean_size()), std::pair("std", data.std_size())}) {
    if (count > 1 && count != job.model().in_channels()) {
      refuse("data.{} has {} values, and needs 1, or one for each of {} channels", name, count,
             job.model().in_channels());
    }
  }
  phase.task = {.model = &find_model(job.model().name()),
                .model_options = {job.model().num_classes(), job.model().zero_init_last()},
                .samples = Loader::input_type(sets.train, plain),
                .mean = {data.mean().begin(), data.mean().end()},
                .std = {data.std().begin(), data.std().end()},
                .loss = job.loss().name() == "mse" ? Loss::kMeanSquaredError : Loss::kCrossEntropy,
                .label_smoothing = job.loss().label_smoothing(),
                .precision = precision_of(job)};
  return phase;
}

// `job_extents` is set if the job file gave a size.
void add_phases(Recipe& recipe, Catalog& catalog, const std::optional<Shape>& job_extents, int cores) {
  v1::JobSpec& job = recipe.spec;
  v1::PhaseSpec whole_job;
  whole_job.set_epochs(job.epochs());
  whole_job.set_batch(job.batch());
  int64_t step = 0;
  int64_t epoch = 0;
  for (int index = 0; index < std::max(job.phases_size(), 1); ++index) {
    v1::PhaseSpec& spec = job.phases().empty() ? whole_job : *job.mutable_phases(index);
    const auto add = [&] {
      const v1::DataSpec data = merged_data(job.data(), spec.data());
      const Catalog::Sets sets = catalog.open(data, "data.");
      default_extents(spec,
                      job_extents.value_or(own_extents(sets.train.dataset().info(), find_model(job.model().name()))));
      recipe.phases.push_back(make_phase(job, spec, data, sets, cores));
    };
    job.phases().empty() ? add() : about(fmt::format("phases[{}]", index), add);
    Phase& phase = recipe.phases.back();
    phase.first_step = step;
    phase.train.options.first_epoch = epoch;
    step += phase.steps();
    epoch += phase.epochs;
    if (step > kMaxSteps) refuse("the job has over {} steps, which is the limit; lower epochs", kMaxSteps);
  }
  recipe.total_steps = job.has_max_steps() ? std::min<int64_t>(job.max_steps(), step) : step;
}

int64_t steps_in(const std::vector<Phase>& phases, double epochs) {
  double steps = 0;
  for (const Phase& phase : phases) {
    steps +=
        std::clamp<double>(epochs - phase.train.options.first_epoch, 0, phase.epochs) * phase.train.batches_per_epoch();
  }
  return static_cast<int64_t>(steps + 1e-6);  // 0.29 epochs of 100 steps are 28.999999999999996.
}

void add_schedules(Recipe& recipe) {
  const v1::JobSpec& job = recipe.spec;
  const std::string& name = job.schedule().name();
  const Schedule shared{
      .curve = name == "cosine" ? Curve::kCosine : (name == "linear" ? Curve::kLinear : Curve::kConstant),
      .lr = job.optimizer().lr(),
      .final_lr = job.schedule().min_lr(),
      .warmup_lr = job.schedule().warmup_lr(),
      .steps = recipe.phases.back().end_step(),
      .warmup_steps = steps_in(recipe.phases, job.schedule().warmup_epochs())};
  for (int index = 0; index < std::ssize(recipe.phases); ++index) {
    Phase& phase = recipe.phases[index];
    phase.schedule = !has_phase_rates(job) ? shared
                                           : Schedule{.curve = Curve::kLinear,
                                                      .lr = job.phases(index).lr(),
                                                      .final_lr = job.phases(index).lr_end(),
                                                      .first_step = phase.first_step,
                                                      .steps = phase.steps()};
  }
}

OptimizerOptions optimizer_options(const v1::OptimizerSpec& spec) {
  OptimizerOptions options{Sgd{spec.momentum(), spec.nesterov()}, spec.weight_decay(), spec.decay_norm_and_bias()};
  if (spec.name() == "adamw") options.rule = AdamW{spec.betas(0), spec.betas(1)};
  return options;
}

void add_findings(Recipe& recipe, const Catalog& catalog) {
  for (const std::string& name : catalog.classes()) recipe.classes.push_back(valid_utf8(name));
  if (recipe.classes.empty() && recipe.spec.loss().name() != "mse") {
    for (int label = 0; label < recipe.spec.model().num_classes(); ++label)
      recipe.classes.push_back(std::to_string(label));
  }
  recipe.dataset_bytes = catalog.bytes();

  int64_t files = 0;
  for (const DatasetInfo* data : catalog.opened()) files += data->samples + std::ssize(data->skipped);
  recipe.skipped = SkippedFiles(files);
  for (const DatasetInfo* data : catalog.opened()) {
    for (const SkippedFile& file : data->skipped) recipe.skipped.add(file);
    recipe.warnings.insert(recipe.warnings.end(), data->warnings.begin(), data->warnings.end());
  }
  recipe.skipped.check_limit(ErrorCode::kInvalidArgument);
  if (recipe.skipped.count() > 0) recipe.warnings.push_back(recipe.skipped.summary() + ". They will be skipped");
}

}  // namespace

Recipe resolve(v1::JobSpec spec, const std::filesystem::path& base, const DataRoots& roots, int cores,
               const std::optional<gpu::DeviceInfo>& gpu) {
  Recipe recipe{.spec = std::move(spec)};
  v1::JobSpec& job = recipe.spec;
  check_fields(job);
  if (!job.model().has_name()) refuse("model.name is required, such as \"resnet18\"");
  const Model& model = *about("model.name", [&] { return &find_model(job.model().name()); });
  resolve_run(job);
  resolve_precision(job, gpu, recipe.warnings);
  resolve_optimizer(job, recipe.warnings);
  resolve_sources(job, base, recipe.warnings);

  Catalog catalog(job, roots);
  const DatasetInfo& train = catalog.open(job.data(), "data.").train.dataset().info();
  resolve_model(job, train, recipe.warnings);
  resolve_preprocessing(job, train, roots);
  const std::optional<Shape> given_extents = has_extents(job) ? std::optional(extents_of(job)) : std::nullopt;
  default_extents(job, own_extents(train, model));
  check_fields(job);  // Some defaults came from the user's files.

  add_phases(recipe, catalog, given_extents, cores);
  const auto validates = [](const Phase& phase) { return phase.validation.has_value(); };
  resolve_validation(job, std::ranges::any_of(recipe.phases, validates), recipe.warnings);
  add_schedules(recipe);
  recipe.optimizer = optimizer_options(job.optimizer());
  add_findings(recipe, catalog);
  return recipe;
}

}  // namespace traind
