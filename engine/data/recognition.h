#pragma once

#include "engine/data/format.h"

namespace traind {

// Whether `path` has a glob or a range, and is not the name of something that exists.
bool is_pattern(const Source& source, const std::filesystem::path& path);

// FormatDef::recognises, for any format and any path.
bool is_recognised_by(const FormatDef& format, const Source& source, const std::filesystem::path& path);

// The deepest folder of a pattern that is meant literally, or all of any other path.
std::string literal_part_of(const Source& source, const std::filesystem::path& path);

}  // namespace traind
