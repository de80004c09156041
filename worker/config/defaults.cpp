#include "worker/config/defaults.h"

#include <algorithm>

#include "engine/tensor/arithmetic.h"
#include "worker/config/data_defaults.h"
#include "worker/config/fine_tuning.h"
#include "worker/config/network_defaults.h"
#include "worker/config/step_config.h"

namespace traind {
namespace {

constexpr double kMomentum = 0.9;
constexpr std::array kBetas{0.9, 0.999};
constexpr int32_t kUnetSteps = 25'000;

// For a JobSpec or a PhaseSpec.
template <typename Spec>
void check_shape(const Spec& spec, const std::string& prefix, bool volumes) {
  if (spec.shape().empty()) return;
  if (spec.has_size()) refuse("{0}size and {0}shape say the same thing; give only one", prefix);
  if (spec.shape_size() == (volumes ? 3 : 2)) return;
  refuse("{}shape must be {}", prefix,
         volumes ? "three numbers: the depth, the height and the width" : "two numbers, the height and the width");
}

// Returns their number.
int resolve_ranks(v1::JobSpec& spec) {
  constexpr int64_t kMaxRanks = 256;  // Each has a connection to every other.
  if (!spec.has_devices()) spec.set_devices(1);
  if (!spec.has_nodes()) spec.set_nodes(1);
  const int64_t ranks = int64_t{spec.devices()} * spec.nodes();
  if (ranks > kMaxRanks) refuse("devices times nodes is {}, and the limit is {}", ranks, kMaxRanks);
  return static_cast<int>(ranks);
}

void resolve_phases(v1::JobSpec& spec, const Model& model) {
  if (spec.has_epochs()) refuse("epochs cannot be given beside phases, each of which has its own; remove it");
  if (spec.has_steps() || spec.has_max_seconds()) {
    refuse("{} cannot be given beside phases, each of which has its epochs; remove it",
           spec.has_steps() ? "steps" : "max_seconds");
  }
  for (int index = 0; index < spec.phases_size(); ++index) {
    v1::PhaseSpec& phase = *spec.mutable_phases(index);
    const std::string prefix = fmt::format("phases[{}].", index);
    if (!phase.has_epochs()) refuse("{}epochs is required", prefix);
    check_shape(phase, prefix, model.spatial_axes == 3);
    if (!phase.has_batch()) phase.set_batch(spec.batch());
    if (!phase.has_micro_batch() && spec.has_micro_batch()) phase.set_micro_batch(spec.micro_batch());
    if (has_phase_rates(spec) && !(phase.has_lr() && phase.has_lr_end())) {
      refuse("{}{} is missing: every phase gives lr and lr_end, or none does", prefix,
             phase.has_lr() ? "lr_end" : "lr");
    }
  }
}

void resolve_schedule(v1::JobSpec& spec, Warnings& warnings) {
  v1::ScheduleSpec& schedule = *spec.mutable_schedule();
  if (!schedule.has_name()) schedule.set_name("cosine");
  if (schedule.name() == "constant") {
    drop_field(schedule, "schedule.", "min_lr", true, "the rate is constant", warnings);
    return;
  }
  schedule.set_min_lr(schedule.min_lr());
  if (schedule.min_lr() > spec.optimizer().lr()) {
    refuse("schedule.min_lr is {}, which is above optimizer.lr, {}", schedule.min_lr(), spec.optimizer().lr());
  }
}

void take_classes_of_graph(v1::ModelSpec& spec, const Model& model, const TaskDef& task, const DatasetInfo& train) {
  const int64_t outputs = model.fixed.classes;
  // One output tells two classes apart, as the second one's logit or probability.
  if (outputs == 1 && task.has_exclusive_classes && train.outputs == 2 && spec.num_classes() <= 2) {
    return spec.set_num_classes(2);
  }
  if (spec.has_num_classes() && spec.num_classes() != outputs) {
    refuse("model.num_classes is {}, and {} has {} outputs; remove it, or export a model with as many",
           spec.num_classes(), model.name, outputs);
  }
  if (outputs > kMaxClasses) refuse("{} has {} outputs, and the limit is {}", model.name, outputs, kMaxClasses);
  if (task.has_exclusive_classes ? train.outputs > outputs : train.outputs != outputs) {
    refuse("data.train has {} {}, and {} has {} outputs; export a model with as many", train.outputs,
           task.has_exclusive_classes ? "classes" : "targets a sample", model.name, outputs);
  }
  spec.set_num_classes(outputs);
}

// Noise comes with any number of channels, and images with 1 or 3.
int64_t default_channels(const v1::JobSpec& spec, const Model& model, const DatasetInfo& train) {
  const int64_t fixed = model.fixed.channels;
  const bool is_free =
      !format_of(spec).reads_files() || (train.schema.image().dtype == DType::kU8 && (fixed == 1 || fixed == 3));
  return fixed > 0 && is_free ? fixed : train.schema.image().shape.back();
}

// A job that trains nothing can only want its weights as they are, head and all.
std::optional<int64_t> outputs_to_keep(const v1::JobSpec& spec, const Model& model, const WeightsFile* weights) {
  if (weights == nullptr || !spec.has_max_steps() || spec.max_steps() > 0) return std::nullopt;
  const std::optional<int64_t> outputs = weights->outputs(model.head);
  return outputs >= 1 && outputs <= kMaxClasses ? outputs : std::nullopt;
}

void resolve_classes(v1::JobSpec& spec, const Model& model, const TaskDef& task, const DatasetInfo& train,
                     const WeightsFile* weights) {
  v1::ModelSpec& given = *spec.mutable_model();
  if (model.fixed.classes > 0) take_classes_of_graph(given, model, task, train);
  if (!given.has_num_classes()) {
    const int64_t least = task.has_exclusive_classes ? outputs_to_keep(spec, model, weights).value_or(1) : 1;
    given.set_num_classes(std::clamp(train.outputs, least, kMaxClasses));
  }
  if (task.check_model != nullptr) task.check_model(model, given.num_classes());
}

void resolve_channels(v1::JobSpec& spec, const Model& model, const DatasetInfo& train) {
  v1::ModelSpec& given = *spec.mutable_model();
  if (!given.has_in_channels()) given.set_in_channels(default_channels(spec, model, train));
  if (train.schema.image().dtype == DType::kU8 && given.in_channels() != 1 && given.in_channels() != 3) {
    refuse("model.in_channels is {}, and images are read as grey (1) or RGB (3)", given.in_channels());
  }
}

void resolve_model_options(v1::ModelSpec& spec, const Model& model) {
  const ModelOptions options = model.resolve(model_options(spec));
  if (model.features.zero_init_last) spec.set_zero_init_last(*options.zero_init_last);
  if (model.features.drop_rate) spec.set_drop_rate(options.drop_rate);
  if (model.features.drop_path_rate) spec.set_drop_path_rate(options.drop_path_rate);
  if (!options.global_pool.empty()) spec.set_global_pool(options.global_pool);
  spec.mutable_filters()->Assign(options.filters.begin(), options.filters.end());
  spec.mutable_pyramid()->Assign(options.pyramid.begin(), options.pyramid.end());
  if (options.deep_supervision) spec.set_deep_supervision(*options.deep_supervision);
  if (options.layer_norm_eps) spec.set_layer_norm_eps(*options.layer_norm_eps);
  if (options.position_antialias) spec.set_position_antialias(*options.position_antialias);
  spec.set_freeze_norm(spec.freeze_norm());
}

int64_t usual_batch(const Model& model) {
  if (model.spatial_axes == 3 || model.features.is_unet) return 2;
  return model.detects ? 8 : 32;
}

double default_lr(const v1::JobSpec& spec, const Model& model) {
  if (spec.optimizer().name() == "adamw") {
    if (spec.model().has_lora()) return 1e-3;  // A step of the factors moves their product far less than themselves.
    // Every layer of a U-Net is normalised, so from random weights it bears a high rate.
    if (model.features.is_unet && !spec.model().has_weights()) return 2e-3;
    if (const std::optional<double> lr = layer_normed_lr(spec.model(), model)) return *lr;
    return model.is_transformer ? 1e-4 : 1e-3;
  }
  return spec.optimizer().name() == "sgd" ? 0.01 : 1;
}

}  // namespace

bool has_phase_rates(const v1::JobSpec& spec) {
  return std::ranges::any_of(spec.phases(), [](const v1::PhaseSpec& one) { return one.has_lr() || one.has_lr_end(); });
}

void resolve_run(v1::JobSpec& spec, const Model& model) {
  spec.set_tensorboard(spec.tensorboard());
  spec.set_priority(spec.priority());
  if (!spec.has_preemptible()) spec.set_preemptible(true);
  spec.set_seed(spec.seed());
  const int ranks = resolve_ranks(spec);
  check_shape(spec, "", model.spatial_axes == 3);
  if (!spec.has_batch()) {
    spec.set_batch(model.fixed.batch > 0 ? std::min<int64_t>(model.fixed.batch, INT32_MAX / ranks) * ranks
                                         : round_up(usual_batch(model), ranks));
  }
  if (!spec.phases().empty()) {
    resolve_phases(spec, model);
  } else if (spec.has_steps() && spec.has_epochs()) {
    refuse("steps and epochs both give the schedule's length; give only one");
  } else if (!spec.has_epochs() && !spec.has_steps() && !awaits_timing(spec)) {
    model.features.is_unet ? spec.set_steps(kUnetSteps) : spec.set_epochs(10);
  }

  if (!spec.memory().has_empty_cache_on_set_data()) spec.mutable_memory()->set_empty_cache_on_set_data(true);
  v1::CheckpointSpec& checkpoint = *spec.mutable_checkpoint();
  checkpoint.set_every_steps(checkpoint.every_steps());
  if (!checkpoint.has_every_seconds()) checkpoint.set_every_seconds(600);
  if (!checkpoint.has_keep_last()) checkpoint.set_keep_last(2);
  if (!checkpoint.has_keep_best()) checkpoint.set_keep_best(1);
}

void resolve_precision(v1::JobSpec& spec, const std::optional<gpu::DeviceInfo>& gpu, Warnings& warnings) {
  if (!spec.has_precision()) {
    spec.set_precision(gpu && gpu->has_bf16 ? "bf16" : "fp32");
  } else if (!gpu && spec.precision() != "fp32") {
    warnings.push_back(fmt::format("precision is {}, but a CPU trains in fp32", spec.precision()));
    spec.set_precision("fp32");
  } else if (gpu && !gpu->has_bf16 && spec.precision() == "bf16") {
    fail(ErrorCode::kFailedPrecondition, "precision is bf16, which the {} does not have; use fp16 or fp32", gpu->name);
  }
}

void resolve_optimizer(v1::JobSpec& spec, const Model& model, const WeightsFile* weights, Warnings& warnings) {
  v1::OptimizerSpec& optimizer = *spec.mutable_optimizer();
  if (!optimizer.has_name()) optimizer.set_name("adamw");
  const bool adamw = optimizer.name() == "adamw";
  const auto drop = [&](const std::string& name, bool harmless, std::string_view why) {
    drop_field(optimizer, "optimizer.", name, harmless, why, warnings);
  };
  if (!adamw) {
    drop("betas", std::ranges::equal(optimizer.betas(), kBetas), optimizer.name() + " has momentum instead");
    if (!optimizer.has_momentum()) optimizer.set_momentum(kMomentum);
    optimizer.set_nesterov(optimizer.nesterov());
    if (optimizer.nesterov() && optimizer.momentum() == 0) refuse("optimizer.nesterov needs a momentum above 0");
  } else {
    drop("momentum", optimizer.momentum() == kMomentum, "adamw has betas instead");
    drop("nesterov", !optimizer.nesterov(), "only sgd and lars have it");
    if (optimizer.betas().empty()) optimizer.mutable_betas()->Assign(kBetas.begin(), kBetas.end());
    if (optimizer.betas_size() != 2) refuse("optimizer.betas must be two numbers, such as [0.9, 0.999]");
  }
  if (!optimizer.has_weight_decay()) optimizer.set_weight_decay(adamw ? 0.01 : 0);
  optimizer.set_decay_norm_and_bias(optimizer.decay_norm_and_bias());
  if (!optimizer.has_layer_decay()) optimizer.set_layer_decay(1);
  optimizer.set_clip_norm(optimizer.clip_norm());
  optimizer.set_ema(optimizer.ema());
  if (optimizer.ema() == 0) {
    drop("ema_warmup", true, "there is no moving average");
  } else if (!optimizer.has_ema_warmup()) {
    optimizer.set_ema_warmup(true);
  }
  if (optimizer.name() == "lars" && optimizer.weight_decay() == 0) {
    warnings.emplace_back(
        "optimizer.weight_decay is 0, and lars adapts only the rates of weights that decay, as in timm");
  }

  if (has_phase_rates(spec)) {
    constexpr std::string_view kWhy = "the phases give lr and lr_end";
    drop("lr", true, kWhy);
    drop_field(spec, "", "schedule", spec.schedule().ByteSizeLong() == 0, kWhy, warnings);
    return;
  }
  if (!optimizer.has_lr()) optimizer.set_lr(fine_tuning_lr(spec, model, weights, default_lr(spec, model)));
  resolve_schedule(spec, warnings);
}

void resolve_warmup(v1::JobSpec& spec, double epochs, Warnings& warnings) {
  v1::ScheduleSpec& schedule = *spec.mutable_schedule();
  if (!schedule.has_warmup_epochs()) schedule.set_warmup_epochs(epochs / 20);
  if (schedule.warmup_epochs() > epochs) {
    refuse("schedule.warmup_epochs is {}, and the job has only {:g} epochs", schedule.warmup_epochs(), epochs);
  }
  if (schedule.warmup_epochs() == 0 && schedule.warmup_lr() != 0) {
    drop_field(schedule, "schedule.", "warmup_lr", true, "there is no warm-up", warnings);
  }
  schedule.set_warmup_lr(schedule.warmup_lr());
}

bool awaits_timing(const v1::JobSpec& spec) {
  return spec.has_max_seconds() && !spec.has_steps() && (!spec.has_max_steps() || spec.max_steps() > 0);
}

void inherit_model(v1::JobSpec& spec, const Model& model, const WeightsFile& weights) {
  v1::ModelSpec& given = *spec.mutable_model();
  if (given.has_name()) {
    check_architecture(weights, given.name(), "model.name");
    if (!given.has_global_pool() && !weights.global_pool.empty()) given.set_global_pool(weights.global_pool);
  }
  inherit_options(given, model, weights);
  if (const auto kept = outputs_to_keep(spec, model, &weights);
      kept && !given.has_num_classes() && !format_of(spec).reads_files()) {
    given.set_num_classes(*kept);
  }
  // Generated data suits any task, so a job that only serves weights takes theirs.
  const bool serves = !format_of(spec).reads_files() && spec.has_max_steps() && spec.max_steps() == 0;
  if (serves && !weights.task.empty() && !spec.has_task() && !spec.loss().has_name()) spec.set_task(weights.task);
}

void check_kind_of_samples(const Model& model, const DatasetInfo& train) {
  if (model.signature) return;
  const bool volumes = train.schema.image().shape.rank() == 4;
  if (volumes != (model.spatial_axes == 3)) {
    refuse("{} takes {}, and data.train has {}", model.name, volumes ? "images (N,C,H,W)" : "volumes (N,C,D,H,W)",
           volumes ? "volumes; use unet" : "images");
  }
}

void resolve_model(v1::JobSpec& spec, const Model& model, const TaskDef& task, const DatasetInfo& train,
                   const WeightsFile* weights) {
  v1::ModelSpec& given = *spec.mutable_model();
  if (!task.has_own_loss()) resolve_classes(spec, model, task, train, weights);
  if (train.schema.has_image()) resolve_channels(spec, model, train);
  resolve_model_options(given, model);
}

}  // namespace traind
