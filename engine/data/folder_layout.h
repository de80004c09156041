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
  std::vector<FolderTree> inner;
};

// Refuses a training set whose folders are not its classes: one that lies above the splits or holds itself once more,
// or that pairs images with masks. The message names the folder to use, where there is one.
void check_class_folders(const std::filesystem::path& path, const FolderTree& tree);

}  // namespace traind
