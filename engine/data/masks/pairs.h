#pragma once

#include <array>
#include <filesystem>
#include <set>
#include <string>
#include <string_view>

#include "engine/data/volumes/cases.h"

namespace traind {

// Whether `path` has a folder of images and one of masks, such as images/ and masks/, or imagesTr/ and labelsTr/.
bool holds_pairs(const Source& source, const std::filesystem::path& path);

// Pairs each image with its mask, as list_cases does for volumes. Refuses what could be paired in two ways.
CaseListing list_pairs(const Source& source, const std::filesystem::path& folder,
                       const std::set<std::string>& earlier = {});

// The names that the case of an image file may have: without its extension, and without its channel's number too.
std::array<std::string_view, 2> case_names_of_image(std::string_view file);

}  // namespace traind
