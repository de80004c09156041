#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "engine/data/dataset.h"
#include "engine/data/roots.h"

namespace traind {

// Each of these checks all that a scan can tell, and refuses a set that has no samples.

// A folder of photos for each class. `classes` is empty for a training set, whose sorted folder names become the
// classes; any other set is given those, and may lack some. Gives u8, with 1 or 3 channels.
std::shared_ptr<const Dataset> open_image_folder(const DataRoots& roots, const std::filesystem::path& folder,
                                                 const std::vector<std::string>& classes = {});

// MNIST's format, plain or gzipped, held in memory. Gives u8, with 1 or 3 channels.
std::shared_ptr<const Dataset> open_idx(const DataRoots& roots, const std::filesystem::path& images);

// A folder with x.npy and y.npy, read as samples are needed. Gives f32 of the stored shape; only flips apply.
std::shared_ptr<const Dataset> open_npy(const DataRoots& roots, const std::filesystem::path& folder);

// Random labels, and f32 noise of unit variance in whatever shape is asked for.
std::shared_ptr<const Dataset> make_synthetic(int64_t samples, int64_t classes, uint64_t seed);

}  // namespace traind
