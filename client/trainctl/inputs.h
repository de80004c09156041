#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "client/client.h"

namespace traind::trainctl {

// A file to predict on.
struct Input {
  Upload upload;
  int64_t bytes = 0;
  // Its own name inside the output folder, after which its mask is named. Different files get different names.
  std::filesystem::path mask_name;
};

// The path's file name in lower case, which is the form that is_passed_over() takes.
std::string lower_name(const std::filesystem::path& path);
// Whether a search of folders skips this entry, because it is hidden or holds a data set's labels.
bool is_passed_over(const std::string& name);

// Absolute, and without "." or "..".
std::filesystem::path whole_path(const std::filesystem::path& path);
// The innermost folder that holds them all, as a whole path.
std::filesystem::path common_folder(std::span<const Input> inputs);

// The named files, and those in the named folders that end in one of `extensions`, from Job.input_extensions. Folders
// are searched in the order of their names, to any depth, passing over hidden files and data sets' labels, and for a
// job that `has_masks`, also overlays and the masks beside images/. Refuses what is missing, is no regular file, or is
// too large to upload. The array of one of the graph's `input_names` is never passed over.
std::vector<Input> find_inputs(std::span<const std::string> paths, std::span<const std::string> extensions,
                               bool has_masks = false, std::span<const std::string> input_names = {});

// The same for a detector, and each photo once. Named files of labels, as from `folder/*`, are passed over too.
std::vector<Input> find_photos(std::vector<std::string> paths, std::span<const std::string> extensions);

}  // namespace traind::trainctl
