#pragma once

// `data.labels` and `data.ignore_label`, between their JSON and the engine's terms.

#include "engine/data/label_map.h"
#include "traind/internal/manifest.pb.h"
#include "traind/v1/job_spec.pb.h"

namespace traind {

// Has no classes if `labels` is not given. Refuses fields that are malformed, or list a label twice.
LabelMap label_map_of(const v1::DataSpec& data);

// What predicted masks hold, whether the checkpoint has `labels` or `label_values`. Has no classes if it has neither.
LabelMap label_map_of(const internal::Preprocessing& trained);

void set_labels(const LabelMap& map, v1::DataSpec& data);
// Does nothing if the map ignores nothing.
void set_ignore_label(const LabelMap& map, v1::DataSpec& data);
// Replaces both fields of a checkpoint's.
void record_labels(const v1::DataSpec& data, internal::Preprocessing& preprocessing);

}  // namespace traind
