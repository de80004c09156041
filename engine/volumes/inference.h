#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <vector>

#include "base/file.h"
#include "engine/data/dataset.h"
#include "engine/volumes/grid.h"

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
};

// Turns f32[batch,D,H,W,channels] into probabilities, f32[batch,D,H,W,classes]. A short batch is filled up with zeros.
using PatchModel = std::function<void(std::span<const float> patches, std::span<float> probabilities)>;

struct VolumeScoring {
  // The data's, where the model has more: Dice leaves the rest out. 0 is all of the model's.
  int64_t classes = 0;
  // The ranks take the cases in turn, and this one scores only its own.
  int rank = 0;
  int ranks = 1;
};

// Each is taken over a whole volume, then averaged over the cases, if there are any. The dice_ce loss is the mean of
// the two losses.
struct VolumeScores {
  double cross_entropy = 0;
  double dice_loss = 0;
  // The mean over the foreground classes. One that neither the labels nor the prediction have scores 1.
  double dice = 0;
  int64_t cases = 0;
  // Left out of `cases`.
  std::vector<SkippedFile> skipped;
};

// `cases` is all or part of a prepared VolumeSet.
VolumeScores validate_volumes(const Subset& cases, const Windows& windows, const VolumeScoring& scoring,
                              const PatchModel& model);
// The most that it holds, for the costliest case. Needs no preparation.
int64_t volume_validation_bytes(const Subset& cases, const Windows& windows);

// Writes the labels of a NIfTI or .npy volume to `mask`, in the source's format, compression and geometry. The
// preprocessed volume passes through a nameless file in the mask's folder. Returns each class's number of voxels.
std::vector<int64_t> predict_mask(const File& source, const std::filesystem::path& mask,
                                  const Preprocessing& preprocessing, const Windows& windows, const PatchModel& model);
// The most that it holds, from the header. Refuses a file that is no volume, or has other channels than the model.
int64_t mask_prediction_bytes(const File& source, const Preprocessing& preprocessing, const Windows& windows);

}  // namespace traind
