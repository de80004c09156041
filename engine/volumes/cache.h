#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include "base/file.h"

namespace traind {

// Changes when the file is written or replaced.
std::string identity_of(const File& file);

// The name of the entry of this kind whose content follows from `key` alone.
std::filesystem::path cache_entry(const std::filesystem::path& cache, std::string_view kind, std::string_view key);

// Has `write` fill the entry, unless it exists. One that exists is whole, also after a kill or a loss of power. Of
// several threads or processes that want the same entry, one writes it and the rest wait.
void fill_once(const std::filesystem::path& entry, const std::function<void(File&)>& write);

}  // namespace traind
