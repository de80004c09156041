#include "worker/config/step_config.h"

#include <cmath>

#include "worker/config/named_inputs.h"

namespace traind {
namespace {

DType precision_of(const v1::JobSpec& job) {
  if (job.precision() == "fp32") return DType::kF32;
  return job.precision() == "bf16" ? DType::kBF16 : DType::kF16;
}

std::vector<Dims> rows_of(const google::protobuf::Value& table) {
  std::vector<Dims> rows;
  for (const auto& row : table.list_value().values()) {
    Dims& numbers = rows.emplace_back();
    for (const auto& number : row.list_value().values()) numbers.push_back(std::llround(number.number_value()));
  }
  return rows;
}

LossOptions loss_options(const v1::LossSpec& loss) {
  LossOptions options{.name = loss.name(), .label_smoothing = loss.label_smoothing()};
  for (const auto& weight : loss.class_weights().list_value().values()) {
    options.class_weights.push_back(static_cast<float>(weight.number_value()));
  }
  if (loss.has_gamma()) options.gamma = loss.gamma();
  if (loss.has_delta()) options.delta = loss.delta();
  return options;
}

}  // namespace

ModelOptions model_options(const v1::ModelSpec& model) {
  return {
      .num_classes = model.num_classes(),
      .zero_init_last = model.has_zero_init_last() ? std::optional(model.zero_init_last()) : std::nullopt,
      .drop_rate = model.drop_rate(),
      .drop_path_rate = model.drop_path_rate(),
      .global_pool = model.global_pool(),
      .filters = {model.filters().begin(), model.filters().end()},
      .strides = rows_of(model.strides()),
      .kernels = rows_of(model.kernels()),
      .deep_supervision = model.has_deep_supervision() ? std::optional(model.deep_supervision()) : std::nullopt,
      .backbone = model.backbone(),
      .pyramid = {model.pyramid().begin(), model.pyramid().end()},
      .norm = model.norm(),
      .layer_norm_eps = model.has_layer_norm_eps() ? std::optional(model.layer_norm_eps()) : std::nullopt,
      .position_grid = {model.position_grid().begin(), model.position_grid().end()},
      .position_antialias = model.has_position_antialias() ? std::optional(model.position_antialias()) : std::nullopt};
}

Freezing freezing_of(const v1::ModelSpec& model) {
  Freezing freezing{{model.freeze().begin(), model.freeze().end()}, model.freeze_norm()};
  if (!model.has_lora()) return freezing;
  const v1::LoraSpec& lora = model.lora();
  freezing.lora = {.rank = lora.rank(),
                   .scale = lora.alpha() / lora.rank(),
                   .targets = {lora.targets().begin(), lora.targets().end()},
                   .unfrozen = {lora.unfreeze().begin(), lora.unfreeze().end()}};
  return freezing;
}

TargetScale target_scale_of(const v1::JobSpec& job) {
  const v1::DataSpec& data = job.data();
  return {{data.target_mean().begin(), data.target_mean().end()}, {data.target_std().begin(), data.target_std().end()}};
}

OptimizerOptions optimizer_options(const v1::OptimizerSpec& optimizer) {
  OptimizerOptions options{.rule = Sgd{optimizer.momentum(), optimizer.nesterov()},
                           .weight_decay = optimizer.weight_decay(),
                           .decay_norm_and_bias = optimizer.decay_norm_and_bias(),
                           .layer_decay = optimizer.layer_decay(),
                           .clip_norm = optimizer.clip_norm(),
                           .ema = optimizer.ema(),
                           .ema_warmup = optimizer.ema_warmup()};
  if (optimizer.name() == "adamw") options.rule = AdamW{optimizer.betas(0), optimizer.betas(1)};
  if (optimizer.name() == "lars") options.rule = Lars{optimizer.momentum(), optimizer.nesterov()};
  return options;
}

StepConfig step_config(const PhaseSettings& phase) {
  const v1::JobSpec& job = phase.job;
  const Transform transform = plain_transform(phase);
  const Schema sample{{{fields::kImage, {DType::kF32, transform.shape()}, Role::kImage}}};
  return {.model = &phase.model,
          .model_options = model_options(job.model()),
          .task = &phase.task,
          .batch = batch_of(sample, phase.inference_batch),
          .mean = transform.mean,
          .std = transform.std,
          .loss = loss_options(job.loss()),
          .target_scale = target_scale_of(job),
          .precision = precision_of(job),
          .freezing = freezing_of(job.model()),
          .seed = job.seed()};
}

StepConfig step_config(const PhaseSettings& phase, const Feed& feed) {
  StepConfig config = step_config(phase);
  config.batch = Loader::batch_schema(feed.samples, feed.options);
  if (feed.options.training) config.batch = config.batch.with_batch_size(phase.micro_batch);
  config.loss.has_ignored = feed.samples.dataset().info().has_ignored;
  check_inputs(config, feed.options.training ? "the training set" : "the validation set");
  if (phase.task.has_own_loss() && !feed.options.training) config.score_names = own_score_names(config);
  return config;
}

}  // namespace traind
