#pragma once

#include "engine/tasks/running_mean.h"
#include "engine/tasks/segmentation/inference.h"

namespace traind {

// What a model was trained with.
struct MaskSettings {
  Preprocessing preprocessing;
  // Empty if masks hold the classes' numbers.
  LabelMap labels;
  Windows windows;
  // Otherwise volumes.
  bool takes_images = false;
};

// What a prediction does beside writing one model's mask.
struct MaskExtras {
  // Where to draw the mask over its image. May be empty.
  std::filesystem::path overlay;
  // Several models' probabilities are averaged on the source's own grid. Only the last writes the mask and the overlay.
  RunningMean::Weights weights;
  std::filesystem::path sums;
};

// `sources` is a volume or an image, or a file for each channel. Writes its labels to `mask`, as the first file's
// mask_writer does. The preprocessed volume passes through nameless files in the mask's folder.
void predict_mask(std::span<const File> sources, const std::filesystem::path& mask, const MaskSettings& settings,
                  const PatchModel& model, const MaskExtras& extras = {});
// The most that it holds, from the headers. Refuses files that are no volume, or have other channels than the model.
int64_t mask_prediction_bytes(std::span<const File> sources, const MaskSettings& settings,
                              const MaskExtras& extras = {});

// Gives each voxel the likeliest of its classes, whose probabilities lie side by side.
void choose_classes(std::span<const float> probabilities, std::span<float> classes);

}  // namespace traind
