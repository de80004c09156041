#pragma once

// The keys of `data` that `unet` chooses from a fingerprint. Each leaves alone what `data` has.

#include "engine/data/volumes/dataset_fingerprint.h"
#include "worker/artifacts/weights_file.h"
#include "worker/config/choices.h"

namespace traind {

// `affordable_voxels` is the largest patch that max_seconds leaves time for, or infinite. Cases that are larger are
// taken at a coarser spacing, as far as their classes are thick enough.
void choose_spacing(v1::DataSpec& data, const DatasetFingerprint& fingerprint, int axes, double affordable_voxels,
                    Choices& choices);

// `backbone` is a pretrained backbone's weights, or null.
void choose_normalization(v1::DataSpec& data, const DatasetFingerprint& fingerprint, const WeightsFile* backbone,
                          Choices& choices);

void choose_augmentation(v1::DataSpec& data, const DatasetFingerprint& fingerprint, int axes, Choices& choices);

}  // namespace traind
