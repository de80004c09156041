#pragma once

#include "engine/tasks/segmentation/inference.h"

namespace traind {

// What a model was trained with.
struct MaskSettings {
  Preprocessing preprocessing;
  // Empty if masks hold the classes' numbers.
  LabelValues label_values;
  Windows windows;
};

// `sources` is a NIfTI or .npy volume, or a NIfTI file for each channel. Writes its labels to `mask`, in the first
// file's format, compression and geometry. The preprocessed volume passes through nameless files in the mask's folder.
void predict_mask(std::span<const File> sources, const std::filesystem::path& mask, const MaskSettings& settings,
                  const PatchModel& model);
// The most that it holds, from the headers. Refuses files that are no volume, or have other channels than the model.
int64_t mask_prediction_bytes(std::span<const File> sources, const MaskSettings& settings);

}  // namespace traind
