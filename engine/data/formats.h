#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "engine/data/dataset.h"
#include "engine/data/image_folder.h"
#include "engine/data/roots.h"

namespace traind {

// Each of these checks all that a scan can tell, and refuses a set that has no samples. image_folder.h has the
// folders of photos.

// Photos without labels, for prediction. Every file is a sample, in this order, and its label is its index, so that a
// batch tells which files it holds. One that cannot be read is among its batch's `skipped`. Never refuses.
std::shared_ptr<const Dataset> open_photos(const DataRoots& roots, const std::vector<std::filesystem::path>& files);

// The photos in a folder and in those inside it, by an image folder's rules. May be empty.
std::vector<std::filesystem::path> find_photos(const DataRoots& roots, const std::filesystem::path& folder);

// MNIST's format, plain or gzipped, held in memory. Gives u8, with 1 or 3 channels.
std::shared_ptr<const Dataset> open_idx(const DataRoots& roots, const std::filesystem::path& images);

// Random labels, and f32 noise of unit variance in whatever shape is asked for.
std::shared_ptr<const Dataset> make_synthetic(int64_t samples, int64_t classes, uint64_t seed, int spatial_axes = 2,
                                              bool labels_each_voxel = false);

}  // namespace traind
