#pragma once

// The keys of `data` that say how a table is read.

#include "engine/data/dataset.h"
#include "worker/config/fields.h"
#include "worker/config/locations.h"

namespace traind {

// Makes the root absolute, and refuses the keys that a phase cannot change. `prefix` is "data." or a phase's.
void resolve_table_keys(v1::DataSpec& data, const std::string& prefix, const Locations& locations, Warnings& warnings);

TableKeys table_keys_of(const v1::DataSpec& data);

// Writes what the scan of the training set found into the spec, so that the job keeps reading the same columns.
void record_table_keys(v1::DataSpec& data, const DatasetInfo& train, bool is_submission);

}  // namespace traind
