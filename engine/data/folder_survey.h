#pragma once

#include "engine/data/format.h"

namespace traind {

// A FormatDef::survey for a folder of photos for each class. Refuses photos that seem to be paired with masks.
std::optional<Survey> survey_class_folders(const Source& source, const std::filesystem::path& folder);

}  // namespace traind
