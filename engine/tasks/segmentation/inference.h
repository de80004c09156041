#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <vector>

#include "base/file.h"
#include "engine/data/dataset.h"
#include "engine/data/label_values.h"
#include "engine/data/volumes/grid.h"

namespace traind {

// How a model that takes patches is moved over a whole volume.
struct Windows {
  Extent patch{};
  int64_t batch = 1;
  // The model's.
  int64_t channels = 1;
  int64_t classes = 2;
  // The least share of a window that its neighbour covers too, in [0, 1).
  double overlap = 0.5;
  // Sums of probabilities that would take more memory than this lie in a nameless file. It changes no bit.
  int64_t slab_limit = 256 << 20;
};

// Turns f32[batch,D,H,W,channels] into probabilities, f32[batch,D,H,W,classes]. A short batch is filled up with zeros.
using PatchModel = std::function<void(std::span<const float> patches, std::span<float> probabilities)>;

class Gallery;

struct VolumeScoring {
  // The ranks take the cases in turn, and this one scores only its own.
  int rank = 0;
  int ranks = 1;
  // What each class's voxels count for in the cross-entropy. Without any, all count alike.
  std::span<const float> class_weights;
  // Is shown every case, unless it is null.
  Gallery* gallery = nullptr;
};

// One case's results, each taken over its whole volume.
struct CaseScores {
  // In the data set.
  int64_t index = 0;
  double cross_entropy = 0;
  double dice_loss = 0;
  // For each class: its Dice score, which is 1 if neither side has it, and the voxels that are labelled with it.
  std::vector<float> dice;
  std::vector<float> labelled;
  // The mean of its voxels' class weights.
  double weight = 1;
};

// Gives `take` the scores of each case that can be read, and returns the files of the others. `cases` is all or part of
// a prepared VolumeSet.
std::vector<SkippedFile> validate_volumes(const Subset& cases, const Windows& windows, const VolumeScoring& scoring,
                                          const PatchModel& model, const std::function<void(CaseScores)>& take);
// The most that it holds, for the costliest case. Needs no preparation.
int64_t volume_validation_bytes(const Subset& cases, const Windows& windows);

}  // namespace traind
