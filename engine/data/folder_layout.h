#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace traind {

struct FolderTree {
  std::string name;
  // Those directly in it, and those at any depth.
  int64_t own_photos = 0;
  int64_t all_photos = 0;
  // The name of a file at any depth that is an image but counts as no photo, such as a camera's raw file.
  std::string foreign_image;
  // Sorted by name.
  std::vector<FolderTree> inner;
};

// Refuses a training set whose folders are not its classes: one that lies above the splits, holds splits or itself once
// more, pairs images with masks, or has a class in a format that is not read. The message names the folder to use,
// where there is one.
void check_class_folders(const std::filesystem::path& path, const FolderTree& tree);

}  // namespace traind
