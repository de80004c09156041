#pragma once

#include "engine/data/format.h"
#include "engine/tasks/task.h"
#include "traind/internal/manifest.pb.h"
#include "worker/config/fields.h"
#include "worker/config/locations.h"

namespace traind {

// A path of a job file, as the resolved spec has it.
std::string absolute_path(const std::filesystem::path& base, const std::string& given);

// The format of a spec that has passed resolve_sources.
inline const FormatDef& format_of(const v1::JobSpec& spec) { return find_format(spec.data().format()); }

// Makes `model.weights` absolute, if it is a path.
void resolve_weights_path(v1::JobSpec& spec, const Locations& locations);

// Recognises the format, if the job does not give it.
const FormatDef& resolve_format(v1::JobSpec& spec, const Locations& locations);

// Settles what decides which files are read: the format, the paths, which become absolute, and the split. Drops or
// refuses the keys that the format has no use for, in the phases too.
void resolve_sources(v1::JobSpec& spec, const Model& model, const Locations& locations, Warnings& warnings);

// The keys of `data` that say the same as `trained`, and apply to `format`.
v1::DataSpec inherited_data(const v1::JobSpec& spec, const FormatDef& format, const internal::Preprocessing& trained);

// The format's usual normalisation, resizing and augmentation, once model.in_channels is known.
v1::DataSpec usual_data(const v1::JobSpec& spec, const FormatDef& format, const Model& model, const DatasetInfo& train);

// Whether some of `data.train` is held out by a fraction or a fold, and so by the seed.
inline bool draws_split(const v1::DataSpec& data) { return data.validation_fraction() > 0 || data.has_folds(); }
// Whether some of it is held out in any way.
inline bool splits_train(const v1::DataSpec& data) { return draws_split(data) || !data.validation_list().empty(); }

// The job's data with a phase's keys laid over it.
v1::DataSpec merged_data(const v1::DataSpec& job, const v1::DataSpec& phase);

}  // namespace traind
