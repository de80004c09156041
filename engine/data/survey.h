#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "engine/data/format.h"

namespace traind {

struct FoundData {
  const FormatDef* format = nullptr;
  Survey sets;
  std::vector<std::string> warnings;
};

// Asks each format about a file, or about a folder and a `train` and a validation folder in it. Refuses a path at which
// none finds data.
FoundData survey_data(const Source& source, const std::filesystem::path& path);

}  // namespace traind
