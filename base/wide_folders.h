#pragma once

#include <filesystem>

namespace traind {

// Whether this canonical folder is /, a home folder or above one. Such a folder holds keys and private files, so it is
// a data root only where someone has named it.
bool is_wide_folder(const std::filesystem::path& folder);

}  // namespace traind
