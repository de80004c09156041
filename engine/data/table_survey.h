#pragma once

#include "engine/data/format.h"

namespace traind {

bool has_table_extension(const std::filesystem::path& name);

// The FormatDef::survey of tables of photos.
std::optional<Survey> survey_tables(const Source& source, const std::filesystem::path& folder);

}  // namespace traind
