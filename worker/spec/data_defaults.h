#pragma once

#include <filesystem>

#include "engine/data/dataset.h"
#include "engine/data/roots.h"
#include "worker/spec/fields.h"

namespace traind {

// Settles what decides which files are read: the format, the paths, which become absolute, and the split. Drops or
// refuses the keys that the format has no use for, in the phases too.
void resolve_sources(v1::JobSpec& spec, const std::filesystem::path& base, Warnings& warnings);

// Fills in the job's normalisation, resizing and augmentation, once model.in_channels is known.
void resolve_preprocessing(v1::JobSpec& spec, const DatasetInfo& train, const DataRoots& roots);

// The job's data with a phase's keys laid over it.
v1::DataSpec merged_data(const v1::DataSpec& job, const v1::DataSpec& phase);

}  // namespace traind
