#pragma once

// The graphs that a phase runs.

#include "engine/models/model.h"
#include "engine/optim/optimizer.h"
#include "engine/optim/schedule.h"

namespace traind {

namespace ports {
// Inputs.
constexpr const char* kSamples = "samples";           // Task::samples.
constexpr const char* kTargets = "targets";           // See Task::targets.
constexpr const char* kStep = "step";                 // i32: the steps done so far.
constexpr const char* kFirstSample = "first_sample";  // i32: where a slice begins in its rank's share.
constexpr const char* kShareBegin = "share_begin";    // i32, with several ranks: where that share begins in the batch.

// Outputs, all f32.
constexpr const char* kLoss = "loss";                // The batch's mean in training, each sample's in evaluation.
constexpr const char* kLr = "lr";                    // The rate that the step used, before layer decay.
constexpr const char* kRank = "rank";                // [batch]: see label_rank().
constexpr const char* kDice = "dice";                // [batch, classes]: see dice_scores().
constexpr const char* kPredictions = "predictions";  // N,[D,H,W,]classes.
}  // namespace ports

enum class Loss { kCrossEntropy, kMeanSquaredError, kDiceAndCrossEntropy };

// What is learned, from which batches.
struct Task {
  const Model* model;
  ModelOptions model_options;
  TensorType samples;        // N,[D,]H,W,C. f32 is used as it is; u8 becomes (x / 255 - mean) / std on the device.
  std::vector<double> mean;  // Per channel, or one for all.
  std::vector<double> std;
  Loss loss = Loss::kCrossEntropy;
  double label_smoothing = 0;
  DType precision = DType::kF32;  // Plan with the same. kF16 adds dynamic loss scaling.

  // Integers are labels, N[,D,H,W]. kF32 has the shape of the model's output: the probabilities for kCrossEntropy.
  // kMeanSquaredError always takes kF32.
  DType targets = DType::kI32;
  Freezing freezing;
  uint64_t seed = 0;  // Of dropout.

  // How many train together, each on an equal share of the batch. A step averages the loss, the gradients and the
  // running statistics over them, in buckets of about `bucket_bytes`, so all hold the same state after it.
  int ranks = 1;
  int64_t bucket_bytes = 16 << 20;
};

// kSamples, kTargets, kStep -> kLoss, kLr. Forward, backward and update.
Graph training_graph(const Task& task, const OptimizerOptions& options, const Schedule& schedule, StateTable& state);

// The same step in slices: this for each slice of a rank's `batch` samples, in order, then update_graph().
// Task::samples is one slice; a shorter last one takes a second graph. The slice that begins at 0 discards what earlier
// ones left. kSamples, kTargets, kStep, kFirstSample -> nothing.
Graph accumulation_graph(const Task& task, int64_t batch, StateTable& state);

// kStep -> kLoss, kLr.
Graph update_graph(const Task& task, const OptimizerOptions& options, const Schedule& schedule, StateTable& state);

// The last two change no state, and read the moving averages if a training graph has put them in `state`. Samples do
// not affect each other, so a short batch can be padded.

// kSamples, kTargets -> kLoss, which is not smoothed; with labels also kRank or, if each voxel has one, kDice.
Graph evaluation_graph(const Task& task, StateTable& state);

// kSamples -> kPredictions: probabilities, or the raw outputs for kMeanSquaredError.
Graph prediction_graph(const Task& task, StateTable& state);

}  // namespace traind
