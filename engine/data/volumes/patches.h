#pragma once

#include <memory>

#include "engine/data/volumes/volume_set.h"

namespace traind {

// Cuts a random patch from a case, and augments it.
std::unique_ptr<SampleReader> make_patch_reader(const VolumeSet& set, const Transform& transform);
int64_t patch_reader_bytes(const Transform& transform);

}  // namespace traind
