#pragma once

#include <string>
#include <string_view>

#include "base/sha256.h"

namespace traind {

// In the uploads' folder. It has a folder for each owner, with a link to each of that owner's uploads.
inline constexpr const char* kUploadOwnersFolder = ".owners";

// What stands for an owner in the names of files.
inline std::string owner_key(std::string_view owner) { return Sha256::of(owner).substr(0, 24); }

}  // namespace traind
