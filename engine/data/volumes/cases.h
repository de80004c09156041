#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "engine/data/source.h"
#include "engine/data/volumes/dataset_json.h"

namespace traind {

struct CaseFiles {
  std::string name;
  // One file, or one for each channel.
  std::vector<std::filesystem::path> images;
  std::filesystem::path labels;
};

// What a folder's names and its dataset.json say.
struct CaseListing {
  // Never empty.
  std::vector<CaseFiles> cases;
  // False for arrays.
  bool is_preprocessed = true;
  DatasetJson description;
  std::vector<std::string> warnings;
};

// Whether `path` is a folder in one of the layouts that list_cases reads.
bool holds_cases(const Source& source, const std::filesystem::path& path);

// Recognises the layout, and pairs each image with its labels. A case that lacks a file is refused, or left out if its
// name is among `earlier`.
CaseListing list_cases(const Source& source, const std::filesystem::path& folder,
                       const std::set<std::string>& earlier = {});

// The name of the case that a file of this name belongs to, or all of it if it has no ending that is known.
std::string_view case_name_of(std::string_view file);

}  // namespace traind
