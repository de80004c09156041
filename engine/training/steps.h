#pragma once

// The graphs that a phase runs. Both take a batch as "samples" and "targets".

#include "engine/models/model.h"
#include "engine/optim/optimizer.h"
#include "engine/optim/schedule.h"

namespace traind {

namespace ports {
constexpr const char* kSamples = "samples";  // Input: Task::samples.
constexpr const char* kTargets = "targets";  // Input: i32[batch] labels, or f32[batch,outputs] for kMeanSquaredError.
constexpr const char* kStep = "step";        // Input of training: i32, the steps done so far.
constexpr const char* kLoss = "loss";        // Output: the batch's mean in training, each sample's in evaluation.
constexpr const char* kLr = "lr";            // Output of training: the rate that the step used.
constexpr const char* kRank = "rank";        // Output of evaluation with labels: f32[batch], see label_rank().
}  // namespace ports

enum class Loss { kCrossEntropy, kMeanSquaredError };

// What is learned, from which batches.
struct Task {
  const Model* model;
  ModelOptions model_options;
  TensorType samples;        // N,H,W,C. f32 is used as it is; u8 becomes (x / 255 - mean) / std on the device.
  std::vector<double> mean;  // Per channel, or one for all.
  std::vector<double> std;
  Loss loss = Loss::kCrossEntropy;
  double label_smoothing = 0;
  DType precision = DType::kF32;  // Plan with the same. kF16 adds dynamic loss scaling.
};

// Forward, backward and update. Each weight is updated as soon as its gradient is complete, except in fp16, where an
// overflow in any gradient must skip them all.
Graph training_graph(const Task& task, const OptimizerOptions& optimizer, const Schedule& schedule, StateTable& state);

// Changes no state, and its loss is not smoothed. Samples do not affect each other, so a short batch can be padded.
Graph evaluation_graph(const Task& task, StateTable& state);

}  // namespace traind
