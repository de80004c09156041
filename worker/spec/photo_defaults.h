#pragma once

// The keys of `data` that say how photos are decoded and given the input's shape.

#include "engine/data/image_folder.h"
#include "worker/spec/recipe.h"

namespace traind {

// Checks them, in the job's `data` or a phase's, and drops or refuses them unless `format` is for photos.
void resolve_photo_keys(v1::DataSpec& data, const std::string& prefix, const std::string& format, Warnings& warnings);

// Copies those that are set, between a spec and what a checkpoint records.
v1::DataSpec inherited_photo_keys(const internal::Preprocessing& trained);
void record_photo_keys(const v1::DataSpec& data, internal::Preprocessing& preprocessing);

// A job that resumes another, or trains nothing, decodes photos as that one did. This settles so before the scan, which
// depends on it.
void keep_photo_keys(v1::JobSpec& job, const Sources& sources);

// Chooses from the photos those that are not `given`. The recipe's spec has what its weights were trained with, which
// stays where it suits the photos, or where the weights are resumed or not trained.
void fit_to_photos(Recipe& recipe, const v1::DataSpec& given, const ImageFolder& photos, bool is_submission);

// Squashes images that are far from the input's shape, unless the job says otherwise.
void fit_to_idx(Recipe& recipe, const DatasetInfo& images);

Decoding decoding_of(const v1::DataSpec& data);

}  // namespace traind
