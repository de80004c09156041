#pragma once

#include <string_view>

#include "engine/data/volumes/cases.h"

namespace traind {

inline constexpr std::string_view kSegmentationEnding = ".seg.nrrd";

// 3D Slicer numbers each file's segments in the order in which they were added. This refuses labels that give one name
// two values. If all labels name their segments and no dataset.json names the classes, those names are the classes.
void name_classes_by_segments(const Source& source, CaseListing& listing);

}  // namespace traind
