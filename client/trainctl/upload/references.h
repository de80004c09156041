#pragma once

#include <filesystem>

#include "client/trainctl/upload/photo_search.h"

// What the files of a job point at. Of the files that they name, only photos, labels and the like are taken, so a
// downloaded list cannot have anything else sent. The daemon reports what is missing or malformed.
namespace traind::trainctl {

// Where a list's photos may be, apart from near the list.
struct PhotoRoots {
  // `data.root`, or else where the training set's photos were found.
  Folders folders;
  // Whether they are only there, and not in a twin of it.
  bool are_certain = false;
};

// Each selects what `file` points at. Those that return folders tell where its photos were found.
Folders select_photos_of_table(const std::filesystem::path& file, const PhotoRoots& roots, Selection& selection);
Folders select_photos_of_coco(const std::filesystem::path& file, const PhotoRoots& roots, Selection& selection);
void select_parts_of_yolo(const std::filesystem::path& file, Selection& selection);
void select_external_data(const std::filesystem::path& onnx_file, Selection& selection);

// For a folder of YOLO's photos, or of images/ and labels/: its labels and its classes' names, if they lie outside.
void select_labels_of_folder(const std::filesystem::path& folder, Selection& selection);
// The shards that a glob or a range names, and the names of their classes. Returns how many shards there are.
int64_t select_shards(const std::filesystem::path& pattern, Selection& selection);
void select_classes_of_shards(const std::filesystem::path& folder, Selection& selection);
// For a folder of shards such as train/: the list of classes above it.
void select_classes_above_shards(const std::filesystem::path& folder, Selection& selection);

// The whole file in UTF-8, without a byte order mark.
std::string read_text_file(const std::filesystem::path& path);

}  // namespace traind::trainctl
