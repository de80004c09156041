#pragma once

// The keys of `data` that are for volumes.

#include "engine/data/volumes/volume_set.h"
#include "traind/internal/manifest.pb.h"
#include "worker/config/fields.h"

namespace traind {

// Checks them, in the job's `data` or a phase's.
void resolve_volume_keys(v1::DataSpec& data, const std::string& prefix, bool is_2d, Warnings& warnings);

// For volumes that are stored as arrays: drops or refuses the keys of a preprocessing that they do not get.
void drop_volume_preprocessing(v1::DataSpec& data, Warnings& warnings);

// Refuses volumes that have a mean and no std, or the reverse. `data` has any phase's keys laid over it.
void check_standardisation(const v1::DataSpec& data);

// Refuses a set of scans for a job that trains on arrays, and the reverse: only scans are preprocessed.
void check_same_kind(const VolumeSet& set, bool trains_on_scans);

// Those that say the same as `trained`, for a job whose own are `given`.
v1::DataSpec inherited_volume_keys(const internal::Preprocessing& trained, const v1::DataSpec& given);

// What a spec asks for, or a checkpoint records.
Preprocessing volume_preprocessing(const v1::DataSpec& data);
Preprocessing volume_preprocessing(const internal::Preprocessing& trained);

}  // namespace traind
