#pragma once

// The graphs that a phase runs.

#include "engine/optim/optimizer.h"
#include "engine/optim/schedule.h"
#include "engine/tasks/task.h"

namespace traind {

// A graph also has an input for each field of its batch, under the field's name.
namespace ports {
// Inputs.
constexpr const char* kStep = "step";                 // i32: the steps done so far.
constexpr const char* kFirstSample = "first_sample";  // i32: where a micro-batch or a validation batch begins.
constexpr const char* kShareBegin = "share_begin";    // i32, with several ranks: where that share begins in the batch.

// Outputs, all f32.
constexpr const char* kLoss = "loss";                // The batch's loss in training, each sample's sum in evaluation.
constexpr const char* kLossWeight = "loss_weight";   // Each sample's weight in evaluation, if the loss has weights.
constexpr const char* kLr = "lr";                    // The rate that the step used, before layer decay.
constexpr const char* kPredictions = "predictions";  // N,[D,H,W,]outputs.
}  // namespace ports

// Standardises the targets of a regression: the model learns (target - mean) / std. The loss is in those units, and the
// statistics and predictions are in the targets' own.
struct TargetScale {
  // One for each output, or none.
  std::vector<float> mean;
  std::vector<float> std;

  explicit operator bool() const { return !mean.empty(); }
};

// All that a phase's graphs are built from, but for the optimiser and the schedule.
struct StepConfig {
  const Model* model;
  ModelOptions model_options;
  const TaskDef* task;
  // An f32 image is used as it is, and a u8 one becomes (x / 255 - mean) / std on the device.
  Schema batch;
  std::vector<double> mean;  // Per channel, or one for all.
  std::vector<double> std;
  LossOptions loss;
  // For a graph that has its own loss: the outputs that evaluation reads, the loss among them.
  std::vector<std::string> score_names;
  TargetScale target_scale;
  DType precision = DType::kF32;  // Plan with the same. kF16 adds dynamic loss scaling.

  Freezing freezing;
  uint64_t seed = 0;  // Of dropout.

  // How many train together, each on an equal share of the batch. A step all-reduces the loss, the gradients and the
  // running statistics, in buckets of about `bucket_bytes`, so all ranks hold the same state after it.
  int ranks = 1;
  int64_t bucket_bytes = 16 << 20;
};

// The model's default task and loss on a batch of these images, which are N,[D,]H,W,C.
StepConfig default_step(const Model& model, const ModelOptions& options, const TensorType& images);

// The multiplications and additions of the model's forward pass over samples of this shape.
double forward_flops(const Model& model, const ModelOptions& options, const Shape& samples);

// The batch, kStep -> kLoss, kLr. Forward, backward and update.
Graph training_graph(const StepConfig& config, const OptimizerOptions& options, const Schedule& schedule,
                     StateTable& state);

// The same step with gradient accumulation: this for each micro-batch of a rank's `batch` samples, in order, then
// update_graph(). StepConfig::batch is one micro-batch, and a shorter last one takes a second graph. The micro-batch
// that begins at 0 discards what earlier ones left. The batch, kStep, kFirstSample -> nothing.
Graph accumulation_graph(const StepConfig& config, int64_t batch, StateTable& state);

// kStep -> kLoss, kLr.
Graph update_graph(const StepConfig& config, const OptimizerOptions& options, const Schedule& schedule,
                   StateTable& state);

// The evaluation and prediction graphs change no state, and read the moving averages if a training graph has put them
// in `state`. Samples do not affect each other, so a short batch can be padded. But a graph's own loss and scores are
// those of its whole batch, which each sample is given.

// The batch, and kFirstSample for an own loss -> kLoss, unsmoothed; any kLossWeight; the task's statistics, by name.
Graph evaluation_graph(const StepConfig& config, StateTable& state);

// The batch's image, or its inputs -> kPredictions, as the task gives them. Not for a graph that has its own loss.
Graph prediction_graph(const StepConfig& config, StateTable& state);

}  // namespace traind
